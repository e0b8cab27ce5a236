"""A dataset is the znode /NAMESPACE/DATASET. A record of the dataset `acl` has its token in its ACL, and no data."""

from kazoo.client import KazooClient
from kazoo.security import OPEN_ACL_UNSAFE, make_digest_acl

from values import NAMESPACE_PATTERN, decode_payload, encode_payload, format_container, format_record, mark_if_corrupt


def build_acl(token):
    return [*OPEN_ACL_UNSAFE, make_digest_acl(token, "lab", read=True)]


def format_path(namespace, change):
    return f"/{namespace}/{change['dataset']}/{change['key']}"


class Client:
    def __init__(self, host):
        self.client = KazooClient(f"{host}:2181", timeout=40)
        self.client.start(60)

    def close(self):
        self.client.stop()

    def write_record(self, namespace, change):
        path, token = format_path(namespace, change), change["value"]
        match change["action"], change["dataset"]:
            case "delete", _:
                self.client.delete(path)
            case "create", "acl":
                self.client.create(path, acl=build_acl(token))
            case "update", "acl":
                self.client.set_acls(path, build_acl(token))
            case "create", _:
                self.client.create(path, encode_payload(token))
            case "update", _:
                self.client.set(path, encode_payload(token))

    def commit_transaction(self, namespace, changes):
        transaction = self.client.transaction()
        for change in changes:
            path = format_path(namespace, change)
            match change["action"]:
                case "create":
                    transaction.create(path, encode_payload(change["value"]))
                case "update":
                    transaction.set_data(path, encode_payload(change["value"]))
                case "delete":
                    transaction.delete(path)
        results = transaction.commit()
        assert not any(isinstance(result, Exception) for result in results), results

    def create_dataset(self, namespace, dataset):
        self.client.create(f"/{namespace}/{dataset}", makepath=True)

    def drop_dataset(self, namespace, dataset):
        self.client.delete(f"/{namespace}/{dataset}", recursive=True)

    def wait_for_replicas(self):
        """No-op: the `sync` call in `list_objects` synchronizes the server that it reads."""

    def list_objects(self):
        self.client.sync("/")
        for namespace in filter(NAMESPACE_PATTERN.fullmatch, self.client.get_children("/")):
            for dataset in self.client.get_children(f"/{namespace}"):
                yield format_container(namespace, dataset)
                for key in self.client.get_children(f"/{namespace}/{dataset}"):
                    yield format_record(namespace, dataset, key, self.read_token(dataset, f"/{namespace}/{dataset}/{key}"))

    def read_token(self, dataset, path):
        if dataset != "acl":
            return decode_payload(self.client.get(path)[0])
        acl = self.client.get_acls(path)[0]
        token = acl[-1].id.id.partition(":")[0]
        return mark_if_corrupt(token, acl == build_acl(token))
