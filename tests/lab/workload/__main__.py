"""Executes the operations of tests/lab/oracle through a client library, and reads a node's state back.

  workload SYSTEM HOST apply [WRITE_CONCERN] < OPERATIONS   prints the index of each acknowledged operation
  workload SYSTEM HOST dump                                 prints this node's workload objects as a JSON array

OPERATIONS is a JSON array; tests/lab/oracle/operation.rs defines its elements. No request is retried, and the
first error ends the run, so the outcome of an operation is never ambiguous. WRITE_CONCERN is MongoDB's `w`.
"""

import contextlib
import importlib
import json
import sys


def apply_operation(client, operation):
    namespace, changes = operation["namespace"], operation["changes"]
    match operation["kind"]:
        case "write":
            client.write_record(namespace, changes[0])
        case "transaction":
            client.commit_transaction(namespace, changes)
        case "catalog":
            client.write_catalog_object(namespace, changes[0])
        case "create-dataset":
            client.create_dataset(namespace, changes[0]["dataset"])
        case "drop-dataset":
            client.drop_dataset(namespace, changes[0]["dataset"])
        case "refresh":
            client.refresh_datasets(namespace)
        case "flush":
            client.flush_datasets(namespace)
        case "compact":
            client.compact_storage()
        case kind:
            raise ValueError(f"unknown operation kind {kind!r}")


def main(system, host, command, *options):
    with contextlib.closing(importlib.import_module(f"{system}_client").Client(host, *options)) as client:
        match command:
            case "apply":
                for index, operation in enumerate(json.load(sys.stdin)):
                    apply_operation(client, operation)
                    print(index)
                client.wait_for_replicas()
            case "dump":
                print(json.dumps(list(client.list_objects())))
            case _:
                raise SystemExit(__doc__)


if len(sys.argv) < 4:
    raise SystemExit(__doc__)
main(*sys.argv[1:])
