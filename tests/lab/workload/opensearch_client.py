"""A dataset is the index NAMESPACE-DATASET, with a replica on every node."""

import base64
import os
import time

from opensearchpy import OpenSearch, helpers

from values import NAMESPACE_PATTERN, encode_payload, format_catalog_object, format_container, format_record, mark_if_corrupt

INDEX_PATTERN = "s*"
REPLICA_COUNT = 2
# Documents that no operation changes, added to each `main` dataset. They are not part of a dump.
PADDING_COUNT = int(os.environ.get("PADDING_COUNT", 0))
PADDING_PREFIX = "padding-"
REPLICA_TIMEOUT_SECONDS = 110


def build_source(token):
    # `integer` exceeds 64 bits, so a lossy numeric conversion changes it.
    return {"token": token, "payload": base64.b64encode(encode_payload(token)).decode(), "integer": 2**80 + 1}


def get_routing(key):
    return "r" if key.endswith("-routed") else None


def is_workload_name(name):
    """False for the templates and pipelines that the server installs."""
    return NAMESPACE_PATTERN.fullmatch(name.partition("-")[0])


class Client:
    def __init__(self, host):
        self.client = OpenSearch(f"http://{host}:9200", timeout=120, max_retries=0)
        major_version = self.read_major_version()
        self.has_mapping_types = major_version < 7
        self.has_composable_templates = major_version >= 7
        self.mapping_type = "_doc" if major_version >= 6 else "doc"
        # By default, 2.x writes only to a shard that has a majority of its copies.
        self.write_parameters = {"consistency": "one"} if major_version == 2 else {}

    def read_major_version(self):
        """Returns the major version of Elasticsearch whose API the server implements."""
        return 7

    def close(self):
        self.client.close()

    def build_mappings(self, mapping):
        return {self.mapping_type: mapping} if self.has_mapping_types else mapping

    def write_record(self, namespace, change):
        # The library's `index` and `delete` cannot name a mapping type.
        path = f"/{namespace}-{change['dataset']}/{self.mapping_type}/{change['key']}"
        parameters = dict(self.write_parameters)
        if routing := get_routing(change["key"]):
            parameters["routing"] = routing
        if change["action"] == "delete":
            self.client.transport.perform_request("DELETE", path, params=parameters)
        else:
            parameters["op_type"] = "create" if change["action"] == "create" else "index"
            self.client.transport.perform_request("PUT", path, params=parameters, body=build_source(change["value"]))

    def create_dataset(self, namespace, dataset):
        seed = int(namespace[1:])
        settings = {
            "number_of_shards": 2 if seed % 5 == 4 and dataset == "main" else 1,
            # With `auto_expand_replicas` the server drops an absent node's retention lease, and rebuilds its replica.
            "number_of_replicas": REPLICA_COUNT,
            "refresh_interval": "1s" if seed % 2 else "-1",
        }
        self.client.indices.create(index=f"{namespace}-{dataset}", body={"settings": settings, "mappings": self.build_mappings({"dynamic": False})})
        if dataset == "main" and PADDING_COUNT > 0:
            type_field = {"_type": self.mapping_type} if self.has_mapping_types else {}
            actions = ({"index": {"_id": f"{PADDING_PREFIX}{index}"} | type_field} for index in range(PADDING_COUNT))
            lines = [line for action in actions for line in (action, {"padding": True})]
            if self.client.bulk(index=f"{namespace}-{dataset}", body=lines, params=self.write_parameters)["errors"]:
                raise RuntimeError(f"the server rejected a padding document of {namespace}-{dataset}")

    def drop_dataset(self, namespace, dataset):
        self.client.indices.delete(index=f"{namespace}-{dataset}")

    def write_catalog_object(self, namespace, change):
        name, token, indices = change["name"], change["value"], self.client.indices
        match change["kind"], change["action"]:
            case "alias", "delete":
                indices.delete_alias(index=f"{namespace}-main", name=name)
            case "alias", _:
                indices.put_alias(index=f"{namespace}-main", name=name, body={"filter": {"term": {"token": token}}})
            case "template", "delete" if not self.has_composable_templates:
                indices.delete_template(name=name)
            case "template", _ if not self.has_composable_templates:
                indices.put_template(name=name, body={"template": f"{name}-*", "mappings": self.build_mappings({"_meta": {"token": token}})})
            case "template", "delete":
                indices.delete_index_template(name=name)
            case "template", _:
                indices.put_index_template(name=name, body={"index_patterns": [f"{name}-*"], "_meta": {"token": token}})
            case "pipeline", "delete":
                self.client.ingest.delete_pipeline(id=name)
            case "pipeline", _:
                self.client.ingest.put_pipeline(id=name, body={"description": token, "processors": []})
            case kind, _:
                raise ValueError(f"unknown catalog kind {kind!r}")

    def refresh_datasets(self, namespace):
        self.client.indices.refresh(index=f"{namespace}-*")

    def flush_datasets(self, namespace):
        self.client.indices.flush(index=f"{namespace}-*")

    def compact_storage(self):
        self.client.indices.forcemerge(index=INDEX_PATTERN, max_num_segments=1)

    def wait_for_replicas(self):
        # One side of a split has too few nodes for every replica.
        status = "green" if self.client.cluster.health()["number_of_data_nodes"] > REPLICA_COUNT else "yellow"
        deadline = time.monotonic() + REPLICA_TIMEOUT_SECONDS
        arguments = {"index": INDEX_PATTERN, "wait_for_status": status, "timeout": f"{REPLICA_TIMEOUT_SECONDS}s", "request_timeout": 120}
        # `wait_for_no_initializing_shards` needs 6.2.
        while self.client.cluster.health(**arguments)["initializing_shards"] > 0:
            if time.monotonic() > deadline:
                raise TimeoutError(f"shards are still initializing after {REPLICA_TIMEOUT_SECONDS} s")
            time.sleep(0.2)

    def list_objects(self):
        self.wait_for_replicas()
        self.client.indices.refresh(index=INDEX_PATTERN)
        metadata = self.client.cluster.state(metric="metadata", local=True)["metadata"]
        for index, definition in self.client.indices.get_alias(index=INDEX_PATTERN, local=True).items():
            namespace, _, dataset = index.partition("-")
            if not NAMESPACE_PATTERN.fullmatch(namespace):
                continue
            yield format_container(namespace, dataset)
            for name, alias in definition["aliases"].items():
                yield format_catalog_object("alias", name, alias.get("filter", {}).get("term", {}).get("token", "corrupt"))
            for hit in helpers.scan(self.client, index=index, preference="_only_local"):
                if hit["_id"].startswith(PADDING_PREFIX):
                    continue
                token = hit["_source"].get("token", "")
                is_intact = hit["_source"] == build_source(token) and hit.get("_routing") == get_routing(hit["_id"])
                yield format_record(namespace, dataset, hit["_id"], mark_if_corrupt(token, is_intact))
        for name, template in metadata.get("index_template", {}).get("index_template", {}).items():
            if is_workload_name(name):
                yield format_catalog_object("template", name, template["_meta"]["token"])
        for name, template in metadata.get("templates", {}).items():
            if is_workload_name(name):
                yield format_catalog_object("template", name, template["mappings"][self.mapping_type]["_meta"]["token"])
        for pipeline in metadata.get("ingest", {}).get("pipeline", []):
            if is_workload_name(pipeline["id"]):
                yield format_catalog_object("pipeline", pipeline["id"], pipeline["config"]["description"])
