//! The rendezvous through which Horovod's ranks find each other: keys over plain HTTP, as `horovodrun` serves them.

use std::cell::RefCell;
use std::collections::HashMap;
use std::io::{self, ErrorKind};

use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::TcpStream;

/// A value is the addresses of one rank.
const LARGEST_REQUEST: u64 = 16 << 20;

pub(super) fn begins_request(first: u8) -> bool {
    matches!(first, b'G' | b'P' | b'D')
}

#[derive(Default)]
pub(super) struct Rendezvous {
    values: RefCell<HashMap<String, Vec<u8>>>,
}

impl Rendezvous {
    /// Horovod connects anew for each request.
    pub(super) async fn serve(&self, mut stream: TcpStream) -> io::Result<()> {
        let (reader, mut writer) = stream.split();
        let mut reader = BufReader::new(reader.take(LARGEST_REQUEST));
        let mut head = String::new();
        while !head.ends_with("\r\n\r\n") {
            if reader.read_line(&mut head).await? == 0 {
                return Err(ErrorKind::UnexpectedEof.into());
            }
        }
        let length = head
            .to_lowercase()
            .lines()
            .find_map(|line| line.strip_prefix("content-length:")?.trim().parse::<u64>().ok());
        // It grows as bytes arrive, so a length that is only claimed takes no memory.
        let (length, mut body) = (length.unwrap_or(0), Vec::new());
        if (&mut reader).take(length).read_to_end(&mut body).await? as u64 != length {
            return Err(ErrorKind::UnexpectedEof.into());
        }
        let mut words = head.split(' ');
        let found = match words.next().zip(words.next()) {
            Some(("PUT", key)) => {
                self.values.borrow_mut().insert(key.into(), body);
                Some(Vec::new())
            }
            Some(("GET", key)) => self.values.borrow().get(key).cloned(),
            // A rank says that it is done, and slower ones have yet to read its key.
            Some(("DELETE", _)) => Some(Vec::new()),
            _ => None,
        };
        let (status, body) = found.map_or(("404 Not Found", Vec::new()), |body| ("200 OK", body));
        let head =
            format!("HTTP/1.1 {status}\r\nContent-Length: {}\r\nConnection: close\r\n\r\n", body.len());
        writer.write_all(&[head.as_bytes(), &body].concat()).await
    }
}
