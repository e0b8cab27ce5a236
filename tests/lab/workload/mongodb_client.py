"""A dataset is the collection DATASET in the database NAMESPACE."""

import subprocess
import sys
from pathlib import Path

# If the current pymongo refuses the selected server version, that version's `driver` directory has an older one.
sys.path.insert(0, subprocess.check_output([Path(__file__).parent.parent / "mongodb", "home"], text=True).strip() + "/driver")

import bson
import pymongo

from values import NAMESPACE_PATTERN, encode_payload, format_catalog_object, format_container, format_record, mark_if_corrupt


def build_fields(token):
    # A conversion through plain JSON changes the types of `int64` and `decimal`.
    return {"token": token, "payload": encode_payload(token), "int64": bson.Int64(1), "decimal": bson.Decimal128("1.10")}


class Client:
    def __init__(self, host, write_concern="majority"):
        self.write_concern = {"w": int(write_concern) if write_concern.isdigit() else write_concern}
        self.client = pymongo.MongoClient(host, directConnection=True, retryWrites=False, timeoutMS=120_000, **self.write_concern)

    def close(self):
        self.client.close()

    def write_record(self, namespace, change, session=None):
        collection, selector = self.client[namespace][change["dataset"]], {"_id": change["key"]}
        match change["action"]:
            case "create":
                collection.insert_one(selector | build_fields(change["value"]), session=session)
            case "update":
                result = collection.update_one(selector, {"$set": build_fields(change["value"])}, session=session)
                assert result.matched_count == 1, change
            case "delete":
                assert collection.delete_one(selector, session=session).deleted_count == 1, change

    def commit_transaction(self, namespace, changes):
        with self.client.start_session() as session, session.start_transaction():
            for change in changes:
                self.write_record(namespace, change, session)

    def run_command(self, namespace, command, argument, **options):
        self.client[namespace].command(command, argument, writeConcern=self.write_concern, **options)

    def create_dataset(self, namespace, dataset):
        self.run_command(namespace, "create", dataset)

    def drop_dataset(self, namespace, dataset):
        self.run_command(namespace, "drop", dataset)

    def write_catalog_object(self, namespace, change):
        name, token, action = change["name"], change["value"], change["action"]
        match change["kind"], action:
            case "index", _:
                if action != "create":
                    self.run_command(namespace, "dropIndexes", "main", index=name)
                if action != "delete":
                    # With a commit quorum, which 4.4 introduced, a build on an isolated primary never finishes.
                    options = {"commitQuorum": 0} if self.client.server_info()["versionArray"] >= [4, 4] else {}
                    self.run_command(namespace, "createIndexes", "main", indexes=[{"name": name, "key": {token: 1}}], **options)
            case "view", "delete":
                self.run_command(namespace, "drop", name)
            case "view", _:
                command = "create" if action == "create" else "collMod"
                self.run_command(namespace, command, name, viewOn="main", pipeline=[{"$match": {"token": token}}])
            case "role", "delete":
                self.run_command(namespace, "dropRole", name)
            case "role", _:
                privilege = {"resource": {"db": namespace, "collection": token}, "actions": ["find"]}
                self.run_command(namespace, f"{action}Role", name, privileges=[privilege], roles=[])
            case "user", "delete":
                self.run_command(namespace, "dropUser", name)
            case "user", _:
                self.run_command(namespace, f"{action}User", name, pwd="lab", customData={"token": token}, roles=[])
            case kind, _:
                raise ValueError(f"unknown catalog kind {kind!r}")

    def list_databases(self):
        return [self.client[name] for name in self.client.list_database_names() if NAMESPACE_PATTERN.fullmatch(name)]

    def compact_storage(self):
        for database in self.list_databases():
            database.command("compact", "main", force=True)

    def wait_for_replicas(self):
        """No-op: each write has already waited for the replicas that `write_concern` requires."""

    def list_objects(self):
        for database in self.list_databases():
            for collection in database.list_collections():
                name = collection["name"]
                if collection["type"] == "view":
                    yield format_catalog_object("view", name, collection["options"]["pipeline"][0]["$match"]["token"])
                elif name != "system.views":
                    yield from self.list_collection_objects(database[name])
        for role in self.client.admin.system.roles.find():
            yield format_catalog_object("role", role["role"], role["privileges"][0]["resource"]["collection"])
        for user in self.client.admin.system.users.find():
            yield format_catalog_object("user", user["user"], user["customData"]["token"])

    def list_collection_objects(self, collection):
        namespace = collection.database.name
        yield format_container(namespace, collection.name)
        for index in collection.list_indexes():
            if index["name"] != "_id_":
                yield format_catalog_object("index", index["name"], next(iter(index["key"])))
        for document in collection.find():
            key, token = document["_id"], document.get("token", "")
            is_intact = bson.encode(document) == bson.encode({"_id": key} | build_fields(token))
            yield format_record(namespace, collection.name, key, mark_if_corrupt(token, is_intact))
