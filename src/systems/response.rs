//! The parsed response or the error of one exchange.

use super::endpoint_table::MAX_LIST_LENGTH;
use crate::model::{
    capture::Exchange,
    request::{FailureStage, RequestOutcome, UtcTime},
    view::NodeStatus,
};
use std::borrow::Cow;

/// A parsed response with the index and timestamps of its exchange.
pub struct ParsedResponse<T> {
    pub value: T,
    pub exchange_index: usize,
    pub sent_at: UtcTime,
    pub received_at: UtcTime,
}

pub struct ResponseError {
    pub status: NodeStatus,
    pub message: String,
    pub exchange_index: usize,
}

/// The reason why a response could not be used.
pub trait ResponseParseError: std::error::Error {
    fn get_node_status(&self) -> NodeStatus {
        NodeStatus::Unreadable
    }
}

/// `None` until the exchange completes.
pub type ResponseState<T> = Option<Result<ParsedResponse<T>, ResponseError>>;

pub fn get_response<T>(response_state: &ResponseState<T>) -> Option<&ParsedResponse<T>> {
    response_state.as_ref()?.as_ref().ok()
}

pub fn get_value<T>(response_state: &ResponseState<T>) -> Option<&T> {
    get_response(response_state).map(|response| &response.value)
}

pub fn get_exchange_index<T>(response_state: &ResponseState<T>) -> Option<usize> {
    get_response(response_state).map(|response| response.exchange_index)
}

pub fn get_error<T>(response_state: &ResponseState<T>) -> Option<&ResponseError> {
    response_state.as_ref()?.as_ref().err()
}

/// `parse_body` receives the response's status code and body.
pub fn parse_exchange<T, E: ResponseParseError>(
    exchange_index: usize,
    exchange: &Exchange,
    parse_body: impl FnOnce(u16, &str) -> Result<T, E>,
) -> Result<ParsedResponse<T>, ResponseError> {
    let create_error = |status, message| ResponseError { status, message, exchange_index };
    let value = match &exchange.outcome {
        RequestOutcome::Response { status, body } => {
            parse_body(*status, body).map_err(|error| create_error(error.get_node_status(), error.to_string()))?
        }
        RequestOutcome::Failed(failure) => {
            let status = match failure.stage {
                FailureStage::Refused => NodeStatus::Refused,
                FailureStage::Timeout => NodeStatus::TimedOut,
                FailureStage::Local | FailureStage::Dns | FailureStage::Unreachable | FailureStage::Tls => {
                    NodeStatus::Unreachable
                }
                FailureStage::Response => NodeStatus::Unreadable,
            };
            return Err(create_error(status, failure.to_string()));
        }
    };
    Ok(ParsedResponse { value, exchange_index, sent_at: exchange.sent_at, received_at: exchange.get_received_at() })
}

/// Returns a failed copy of `exchange` if its body has more than `max_item_count` items or lines, so that it is never
/// parsed.
pub fn reject_oversized_response(exchange: &Exchange, max_item_count: usize) -> Option<Exchange> {
    let RequestOutcome::Response { body, .. } = &exchange.outcome else { return None };
    let is_oversized =
        body.len() > max_item_count && body.bytes().filter(|byte| b",\n".contains(byte)).count() > max_item_count;
    is_oversized.then(|| Exchange {
        outcome: RequestOutcome::new_failure(FailureStage::Response, "the response lists too many members"),
        ..exchange.clone()
    })
}

/// Returns `exchange`, or its rejection if it is an oversized response to one of the `member_list_probes`.
pub fn limit_member_list<'a>(exchange: &'a Exchange, member_list_probes: &[&str]) -> Cow<'a, Exchange> {
    let is_member_list = member_list_probes.contains(&exchange.probe_request.probe_name.as_str());
    let rejection = reject_oversized_response(exchange, MAX_LIST_LENGTH).filter(|_| is_member_list);
    rejection.map_or(Cow::Borrowed(exchange), Cow::Owned)
}
