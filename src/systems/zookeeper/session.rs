//! A client session with one server. It never reconnects, so all its reads are from one process.

use super::wire::{JuteDecoder, ZkReply, ZkRequest};
use crate::{
    model::address::Address,
    transport::{Connector, socket::AsyncStream},
};
use anyhow::{Context, Result, anyhow, ensure};
use futures_util::future::try_join;
use std::time::Duration;
use tokio::{
    io::{AsyncRead, AsyncReadExt, AsyncWriteExt, BufReader, ReadHalf, WriteHalf},
    sync::{mpsc, oneshot},
    time::timeout,
};

pub const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
const REPLY_TIMEOUT: Duration = Duration::from_secs(30);
const SESSION_TIMEOUT_MS: i32 = 30_000;
const MAX_FRAME_BYTES: u32 = 256 << 20;
const SESSION_CLOSED_MESSAGE: &str = "the session is closed";

struct ZkRequestBatch {
    requests: Vec<ZkRequest>,
    reply_sender: oneshot::Sender<Result<Vec<ZkReply>>>,
}

/// A task owns the connection, so that a cancelled caller leaves no unread reply on it.
pub struct ZkSession(mpsc::UnboundedSender<ZkRequestBatch>);

impl ZkSession {
    pub async fn open_session(connector: &Connector, address: &Address) -> Result<Self> {
        let stream = timeout(CONNECT_TIMEOUT, connector.open_stream(address)).await;
        let stream = stream.context("the connection timed out")?.map_err(|failure| anyhow!("{failure}"))?;
        let (reader, writer) = tokio::io::split(stream);
        let mut connection = ZkConnection { reader: BufReader::with_capacity(64 << 10, reader), writer };
        let session_timeout = timeout(CONNECT_TIMEOUT, connection.start_session())
            .await
            .ok()
            .and_then(Result::ok)
            .context("cannot open a session; the server may have no quorum")?;
        let (sender, receiver) = mpsc::unbounded_channel();
        tokio::spawn(connection.serve_batches(receiver, session_timeout / 3));
        let session = Self(sender);
        if let Some(credentials) = &connector.login.credentials {
            let password = credentials.expose_password().unwrap_or_default();
            let reply = session.send_request(ZkRequest::build_auth_request(&credentials.user, password)).await?;
            reply.get_body().context("the server refused the digest credentials")?;
        }
        Ok(session)
    }

    /// Pipelines `requests`. The server applies them in order, and there is one reply for each.
    pub async fn send_requests(&self, requests: Vec<ZkRequest>) -> Result<Vec<ZkReply>> {
        if requests.is_empty() {
            return Ok(Vec::new());
        }
        let (reply_sender, reply_receiver) = oneshot::channel();
        self.0.send(ZkRequestBatch { requests, reply_sender }).ok().context(SESSION_CLOSED_MESSAGE)?;
        reply_receiver.await.context(SESSION_CLOSED_MESSAGE)?
    }

    pub async fn send_request(&self, request: ZkRequest) -> Result<ZkReply> {
        self.send_requests(vec![request]).await?.pop().context(SESSION_CLOSED_MESSAGE)
    }

    /// Closes explicitly: a session expiry is a transaction, which could occur during a later read.
    pub async fn close_session(&self) {
        let _ = timeout(CONNECT_TIMEOUT, self.send_request(ZkRequest::build_close_request())).await;
    }
}

struct ZkConnection {
    reader: BufReader<ReadHalf<Box<dyn AsyncStream>>>,
    writer: WriteHalf<Box<dyn AsyncStream>>,
}

impl ZkConnection {
    /// Returns the negotiated session timeout.
    async fn start_session(&mut self) -> Result<Duration> {
        let frames = self.exchange_frames(&[ZkRequest::build_connect_request(SESSION_TIMEOUT_MS)]).await?.concat();
        let mut decoder = JuteDecoder(&frames);
        let (_protocol_version, timeout_ms) = (decoder.read_int()?, decoder.read_int()?);
        ensure!(timeout_ms > 0, "the session expired");
        Ok(Duration::from_millis(timeout_ms.unsigned_abs().into()))
    }

    async fn serve_batches(mut self, mut batches: mpsc::UnboundedReceiver<ZkRequestBatch>, ping_interval: Duration) {
        loop {
            let (requests, reply_sender) = match timeout(ping_interval, batches.recv()).await {
                Ok(Some(batch)) => (batch.requests, Some(batch.reply_sender)),
                Ok(None) => break,
                Err(_) => (vec![ZkRequest::build_ping_request()], None),
            };
            let frames = self.exchange_frames(&requests).await.context("the connection to the server failed");
            let has_connection_failed = frames.is_err();
            if let Some(sender) = reply_sender {
                let _ = sender.send(frames.and_then(|frames| frames.into_iter().map(ZkReply::from_frame).collect()));
            }
            if has_connection_failed {
                return;
            }
        }
        let _ = self.exchange_frames(&[ZkRequest::build_close_request()]).await;
    }

    /// Reads while it writes, because a server stops reading from a client with too many pending replies.
    async fn exchange_frames(&mut self, requests: &[ZkRequest]) -> Result<Vec<Vec<u8>>> {
        let mut output_buffer = Vec::with_capacity(requests.iter().map(|request| 4 + request.0.len()).sum());
        for ZkRequest(frame) in requests {
            output_buffer.extend(u32::try_from(frame.len())?.to_be_bytes());
            output_buffer.extend(frame);
        }
        let write_future = async {
            self.writer.write_all(&output_buffer).await?;
            anyhow::Ok(self.writer.flush().await?)
        };
        let read_future = async {
            let mut frames = Vec::with_capacity(requests.len());
            for _ in requests {
                let frame = timeout(REPLY_TIMEOUT, read_frame(&mut self.reader)).await;
                frames.push(frame.with_context(|| format!("no reply within {REPLY_TIMEOUT:?}"))??);
            }
            Ok(frames)
        };
        Ok(try_join(write_future, read_future).await?.1)
    }
}

async fn read_frame(reader: &mut (impl AsyncRead + Unpin)) -> Result<Vec<u8>> {
    let length = reader.read_u32().await?;
    ensure!(length <= MAX_FRAME_BYTES, "a reply of {length} bytes exceeds the limit of {MAX_FRAME_BYTES}");
    let mut frame = vec![0; length as usize];
    reader.read_exact(&mut frame).await?;
    Ok(frame)
}
