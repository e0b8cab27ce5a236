//! JSON gateway requests for membership changes, and the equivalent `etcdctl` commands.

use crate::{
    engine::system::{AdminCall, AdminCommandBuilder, AdminCommandError},
    model::{
        address::Endpoint,
        request::{HttpMethod, HttpRequest, TransportRequest},
    },
};
use serde::Deserialize;
use serde_json::{Value, json};

pub const STATUS_PATH: &str = "/v3/maintenance/status";
pub const TXN_PATH: &str = "/v3/kv/txn";
pub const HASH_PATH: &str = "/v3/maintenance/hashkv";
pub const RANGE_PATH: &str = "/v3/kv/range";
/// A zero byte in Base64. As both `key` and `range_end`, it selects every key.
pub const ALL_KEYS: &str = "AA==";

pub fn build_post_request(endpoint: &Endpoint, path: &str, body: &Value) -> HttpRequest {
    HttpRequest::new(endpoint, HttpMethod::Post, path, Some(body.to_string()))
}

/// A runbook's `admin` command. Member ids are hexadecimal.
#[derive(Deserialize)]
#[serde(rename_all = "kebab-case")]
enum EtcdMembershipChange {
    Remove(String),
    AddLearner {
        name: String,
        #[serde(rename = "peers")]
        peer_urls: Vec<String>,
    },
    Promote(String),
}

impl AdminCommandBuilder for super::Etcd {
    /// The member that receives a change checks it against its own peer status. A pipeline request that fails after
    /// the streams have reconnected marks the peer inactive on that member alone, until the next reconnect.
    fn can_voters_forward_commands(&self) -> bool {
        true
    }

    fn build_admin_request(&self, call: AdminCall) -> Result<(TransportRequest, Vec<String>), AdminCommandError> {
        let change = serde_json::from_str(call.command).map_err(|error| AdminCommandError::UnknownCommand {
            expected: "`remove`, `add-learner` or `promote`",
            error,
        })?;
        let build_id_body = |member_id: &str| {
            u64::from_str_radix(member_id, 16)
                .map(|member_id| json!({ "ID": member_id.to_string() }))
                .map_err(|_| AdminCommandError::InvalidMemberId(member_id.into()))
        };
        let (operation, body, arguments) = match change {
            EtcdMembershipChange::Remove(member_id) => ("remove", build_id_body(&member_id)?, vec![member_id]),
            EtcdMembershipChange::Promote(member_id) => ("promote", build_id_body(&member_id)?, vec![member_id]),
            EtcdMembershipChange::AddLearner { name, peer_urls } => (
                "add",
                json!({ "peerURLs": peer_urls, "isLearner": true }),
                vec!["--learner".into(), format!("--peer-urls={}", peer_urls.join(",")), "--".into(), name],
            ),
        };
        let url = HttpRequest::new(&call.endpoint, HttpMethod::Get, "", None)
            .format_url(call.connection_options.uses_tls(call.system_options));
        let login_arguments = call.user.iter().flat_map(|user| ["--user".into(), (*user).into()]);
        let command_line = ["etcdctl".into(), "--endpoints".into(), url].into_iter().chain(login_arguments);
        let command_line = command_line.chain(call.connection_options.to_cli_arguments([
            "--cacert",
            "--cert",
            "--key",
            "--insecure-skip-tls-verify",
            "",
        ]));
        let request = build_post_request(&call.endpoint, &format!("/v3/cluster/member/{operation}"), &body);
        Ok((
            TransportRequest::Http(request),
            command_line.chain(["member".into(), operation.into()]).chain(arguments).collect(),
        ))
    }
}
