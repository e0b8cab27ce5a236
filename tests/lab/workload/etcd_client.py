"""A dataset is the key prefix /NAMESPACE/DATASET/. Each key of the dataset `leased` has a separate lease."""

import base64

from etcd3gw.client import Etcd3Client

from values import PRESENT, decode_payload, encode_payload, format_catalog_object, format_record, mark_if_corrupt

# Longer than any incident, so that no key expires during a test.
LEASE_TTL_SECONDS = 86_400


def encode_bytes(data):
    return base64.b64encode(data).decode()


def build_prefix_range(prefix):
    range_end = prefix[:-1] + chr(ord(prefix[-1]) + 1)
    return {"key": encode_bytes(prefix.encode()), "range_end": encode_bytes(range_end.encode())}


class Client:
    def __init__(self, host):
        self.client = Etcd3Client(host, timeout=120, api_path="/v3/")

    def close(self):
        self.client.session.close()

    def send_request(self, path, **body):
        return self.client.post(self.client.get_url(path), json=body)

    def build_request(self, namespace, change):
        request = {"key": encode_bytes(f"/{namespace}/{change['dataset']}/{change['key']}".encode())}
        if change["action"] != "delete":
            request["value"] = encode_bytes(encode_payload(change["value"]))
            if change["dataset"] == "leased":
                request["lease"] = self.client.lease(LEASE_TTL_SECONDS).id
        return request

    def write_record(self, namespace, change):
        self.send_request("kv/deleterange" if change["action"] == "delete" else "kv/put", **self.build_request(namespace, change))

    def commit_transaction(self, namespace, changes):
        requests = [
            {"request_delete_range" if change["action"] == "delete" else "request_put": self.build_request(namespace, change)}
            for change in changes
        ]
        assert self.client.transaction({"success": requests})["succeeded"], changes

    def drop_dataset(self, namespace, dataset):
        self.send_request("kv/deleterange", **build_prefix_range(f"/{namespace}/{dataset}/"))

    def write_catalog_object(self, namespace, change):
        name, action = change["name"], change["action"]
        match change["kind"], action:
            case "role", _:
                if action != "create":
                    self.send_request("auth/role/delete", role=name)
                if action != "delete":
                    self.send_request("auth/role/add", name=name)
                    self.send_request("auth/role/grant", name=name, perm={"key": encode_bytes(change["value"].encode())})
            case "user", "create":
                self.send_request("auth/user/add", name=name, options={"no_password": True})
            case "user", "delete":
                self.send_request("auth/user/delete", name=name)
            case unsupported:
                raise ValueError(f"unsupported catalog change {unsupported!r}")

    def compact_storage(self):
        self.send_request("kv/compaction", revision=self.client.status()["header"]["revision"], physical=True)

    def wait_for_replicas(self):
        """No-op: the linearizable read in `list_objects` synchronizes the member that it reads."""

    def list_objects(self):
        for entry in self.send_request("kv/range", **build_prefix_range("/s")).get("kvs", []):
            _, namespace, dataset, key = base64.b64decode(entry["key"]).decode().split("/")
            token = decode_payload(base64.b64decode(entry.get("value", "")))
            yield format_record(namespace, dataset, key, mark_if_corrupt(token, ("lease" in entry) == (dataset == "leased")))
        for name in self.send_request("auth/role/list").get("roles", []):
            permissions = self.send_request("auth/role/get", role=name).get("perm", [])
            yield format_catalog_object("role", name, ",".join(base64.b64decode(entry["key"]).decode() for entry in permissions))
        for name in self.send_request("auth/user/list").get("users", []):
            yield format_catalog_object("user", name, PRESENT)
