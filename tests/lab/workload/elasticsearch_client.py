"""The OpenSearch client, with the API version of the Elasticsearch node."""

import opensearch_client


class Client(opensearch_client.Client):
    def read_major_version(self):
        [node] = self.client.nodes.info(node_id="_local", metric="os")["nodes"].values()
        return int(node["version"].split(".")[0])
