//! A mock MongoDB server on loopback, whose responses a test supplies.

use bson::{DateTime, Document, Timestamp, doc};
use std::sync::Arc;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{TcpListener, TcpStream},
};

const OP_MSG: i32 = 2013;

/// Takes a command's name and body. `None` selects the default response.
pub type CommandHandler = dyn Fn(&str, &Document) -> Option<Document> + Send + Sync;

pub fn build_cursor(documents: Vec<Document>) -> Document {
    doc! { "cursor": { "id": 0_i64, "ns": "shop.orders", "firstBatch": documents } }
}

pub fn build_default_response(command_name: &str) -> Document {
    match command_name {
        "isMaster" | "hello" => doc! {
            "ismaster": true, "minWireVersion": 0, "maxWireVersion": 25, "logicalSessionTimeoutMinutes": 30,
            "maxBsonObjectSize": 16 << 20, "maxMessageSizeBytes": 48_000_000, "maxWriteBatchSize": 100_000,
            "setName": "rs0", "lastWrite": { "opTime": { "ts": Timestamp { time: 1, increment: 1 }, "t": 1 }, "lastWriteDate": DateTime::now() },
        },
        "getCmdLineOpts" => doc! { "parsed": {} },
        "listDatabases" => doc! { "databases": [{ "name": "admin" }, { "name": "shop" }] },
        "find" | "listCollections" | "listIndexes" => build_cursor(Vec::new()),
        _ => doc! {},
    }
}

async fn serve_connection(mut socket: TcpStream, handler: Arc<CommandHandler>) -> std::io::Result<()> {
    loop {
        let mut message = vec![0; socket.read_u32_le().await? as usize - 4];
        socket.read_exact(&mut message).await?;
        // The rest of the header, the flags and the section kind take 17 bytes.
        let command = Document::from_reader(&message[17..]).unwrap();
        let command_name = command.keys().next().unwrap();
        let mut response = handler(command_name, &command).unwrap_or_else(|| build_default_response(command_name));
        response.insert("ok", response.get_i32("ok").unwrap_or(1));
        let body = response.to_vec().unwrap();
        let length_bytes = (body.len() as i32 + 21).to_le_bytes();
        socket
            .write_all(&[&length_bytes[..], &[0; 4], &message[..4], &OP_MSG.to_le_bytes(), &[0; 5], &body].concat())
            .await?;
    }
}

pub async fn serve_commands(listener: TcpListener, handler: Arc<CommandHandler>) {
    while let Ok((socket, _)) = listener.accept().await {
        tokio::spawn(serve_connection(socket, handler.clone()));
    }
}
