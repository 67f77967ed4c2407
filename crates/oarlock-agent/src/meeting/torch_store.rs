//! The server side of PyTorch's `TCPStore`, through which ranks find each other.
//!
//! torchrun's agent serves it too. It listens before any rank starts, so no rank sits out a
//! connection's back-off, and it outlives rank 0. Numbers are little-endian, and a string is its
//! length in eight bytes and then its bytes.

use std::cell::RefCell;
use std::collections::{HashMap, VecDeque};
use std::io::{self, ErrorKind};
use std::rc::Rc;

use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::TcpStream;
use tokio::sync::Notify;

const MAGIC: u32 = 0x3C85_F7CE;
/// Well above the 8 MiB at which PyTorch's own server gives up.
const LARGEST_REQUEST: u64 = 256 << 20;

const VALIDATE: u8 = 0;
const SET: u8 = 1;
const COMPARE_SET: u8 = 2;
const GET: u8 = 3;
const ADD: u8 = 4;
const CHECK: u8 = 5;
const WAIT: u8 = 6;
const COUNT_KEYS: u8 = 7;
const DELETE: u8 = 8;
const APPEND: u8 = 9;
const MULTI_GET: u8 = 10;
const MULTI_SET: u8 = 11;
const CANCEL_WAIT: u8 = 12;
const PING: u8 = 13;
const QUEUE_PUSH: u8 = 14;
const QUEUE_POP: u8 = 15;
const QUEUE_LEN: u8 = 16;
const LIST_KEYS: u8 = 17;
const BARRIER: u8 = 18;

const READY: u8 = 0;
const NOT_READY: u8 = 1;
const WAIT_CANCELLED: u8 = 1;

#[derive(Debug, thiserror::Error)]
pub(super) enum Error {
    #[error(transparent)]
    Io(#[from] io::Error),
    #[error("unknown request {0}")]
    Unknown(u8),
}

type Bytes = Vec<u8>;

#[derive(Default)]
struct Data {
    values: HashMap<Bytes, Bytes>,
    queues: HashMap<Bytes, VecDeque<Bytes>>,
    waiters: HashMap<Bytes, Rc<Notify>>,
}

impl Data {
    fn has(&self, key: &[u8]) -> bool {
        self.values.contains_key(key) || self.queue_len(key) > 0
    }

    fn get(&self, key: &[u8]) -> &[u8] {
        self.values.get(key).map_or(&[], Vec::as_slice)
    }

    fn queue_len(&self, key: &[u8]) -> usize {
        self.queues.get(key).map_or(0, VecDeque::len)
    }

    /// Counters are stored as decimal text.
    fn counter(&self, key: &[u8]) -> io::Result<i64> {
        let number = |text: &Bytes| str::from_utf8(text).ok()?.trim().parse().ok();
        self.values.get(key).map_or(Some(0), number).ok_or(ErrorKind::InvalidData.into())
    }

    fn set(&mut self, key: Bytes, value: Bytes) {
        self.wake(&key);
        self.values.insert(key, value);
    }

    fn wake(&mut self, key: &[u8]) {
        self.waiters.remove(key).inspect(|waiters| waiters.notify_waiters());
    }
}

#[derive(Default)]
pub(super) struct TorchStore(RefCell<Data>);

struct Client {
    stream: BufReader<TcpStream>,
    /// How many more bytes the request may have.
    allowance: u64,
    reply: Bytes,
}

impl Client {
    async fn string(&mut self) -> io::Result<Bytes> {
        let len = self.stream.read_u64_le().await?;
        self.allowance = self.allowance.checked_sub(len.saturating_add(64)).ok_or(ErrorKind::InvalidData)?;
        let mut bytes = Vec::new();
        let read = (&mut self.stream).take(len).read_to_end(&mut bytes).await?;
        if read as u64 == len { Ok(bytes) } else { Err(ErrorKind::UnexpectedEof.into()) }
    }

    async fn strings(&mut self) -> io::Result<Vec<Bytes>> {
        let mut strings = Vec::new();
        for _ in 0..self.stream.read_u64_le().await? {
            strings.push(self.string().await?);
        }
        Ok(strings)
    }

    fn put_number(&mut self, number: usize) {
        self.reply.extend((number as u64).to_le_bytes());
    }

    fn put_string(&mut self, bytes: &[u8]) {
        self.put_number(bytes.len());
        self.reply.extend_from_slice(bytes);
    }
}

impl TorchStore {
    pub(super) async fn serve(&self, stream: TcpStream) -> Result<(), Error> {
        let mut client = Client { stream: BufReader::new(stream), allowance: 0, reply: Vec::new() };
        if client.stream.read_u8().await? != VALIDATE || client.stream.read_u32_le().await? != MAGIC {
            return Ok(());
        }
        loop {
            client.allowance = LARGEST_REQUEST;
            let request = client.stream.read_u8().await?;
            self.answer(request, &mut client).await?;
            client.stream.write_all(&std::mem::take(&mut client.reply)).await?;
        }
    }

    async fn answer(&self, request: u8, client: &mut Client) -> Result<(), Error> {
        match request {
            PING => {
                let nonce = client.stream.read_u32_le().await?;
                client.reply.extend(nonce.to_le_bytes());
            }
            SET | MULTI_SET => {
                for _ in 0..if request == SET { 1 } else { client.stream.read_u64_le().await? } {
                    let (key, value) = (client.string().await?, client.string().await?);
                    self.0.borrow_mut().set(key, value);
                }
            }
            APPEND | QUEUE_PUSH => {
                let (key, value) = (client.string().await?, client.string().await?);
                let mut data = self.0.borrow_mut();
                data.wake(&key);
                match request {
                    APPEND => data.values.entry(key).or_default().extend(value),
                    _ => data.queues.entry(key).or_default().push_back(value),
                }
            }
            COMPARE_SET => {
                let (key, expected, wanted) =
                    (client.string().await?, client.string().await?, client.string().await?);
                let mut data = self.0.borrow_mut();
                if data.get(&key) == expected {
                    data.set(key.clone(), wanted);
                }
                client.put_string(data.values.get(&key).unwrap_or(&expected));
            }
            GET | MULTI_GET => {
                let keys =
                    if request == GET { vec![client.string().await?] } else { client.strings().await? };
                keys.iter().for_each(|key| client.put_string(self.0.borrow().get(key)));
            }
            ADD => {
                let (key, amount) = (client.string().await?, client.stream.read_i64_le().await?);
                let mut data = self.0.borrow_mut();
                let sum = data.counter(&key)?.wrapping_add(amount);
                data.set(key, sum.to_string().into());
                client.reply.extend(sum.to_le_bytes());
            }
            CHECK => {
                let keys = client.strings().await?;
                client.reply.push(if keys.iter().all(|key| self.0.borrow().has(key)) {
                    READY
                } else {
                    NOT_READY
                });
            }
            WAIT => {
                let keys = client.strings().await?;
                self.wait(client, &keys, Data::has).await?;
            }
            BARRIER => {
                let (key, size) = (client.string().await?, client.stream.read_i64_le().await?);
                self.arrive(&key, size)?;
                self.wait(client, &[key], |data, key| data.counter(key).is_ok_and(|count| count >= size))
                    .await?;
            }
            CANCEL_WAIT => client.reply.push(WAIT_CANCELLED),
            DELETE => {
                let key = client.string().await?;
                client.put_number(self.0.borrow_mut().values.remove(&key).is_some().into());
            }
            COUNT_KEYS | LIST_KEYS => {
                let data = self.0.borrow();
                client.put_number(data.values.len());
                if request == LIST_KEYS {
                    data.values.keys().for_each(|key| client.put_string(key));
                }
            }
            QUEUE_LEN | QUEUE_POP => {
                let key = client.string().await?;
                let mut data = self.0.borrow_mut();
                client.put_number(data.queue_len(&key));
                if request == QUEUE_POP
                    && let Some(value) = data.queues.get_mut(&key).and_then(VecDeque::pop_front)
                {
                    client.put_string(&value);
                }
            }
            unknown => return Err(Error::Unknown(unknown)),
        }
        Ok(())
    }

    fn arrive(&self, key: &[u8], size: i64) -> io::Result<()> {
        let mut data = self.0.borrow_mut();
        let count = data.counter(key)?.saturating_add(1);
        data.values.insert(key.to_vec(), count.to_string().into());
        // Waking everyone at each arrival would cost the square of the gang's size.
        if count == 1 || count >= size {
            data.wake(key);
        }
        Ok(())
    }

    /// Answers once `ready` has held for each key. A client that loses patience speaks first.
    async fn wait(
        &self,
        client: &mut Client,
        keys: &[Bytes],
        ready: impl Fn(&Data, &[u8]) -> bool,
    ) -> io::Result<()> {
        for key in keys {
            while !ready(&self.0.borrow(), key) {
                let waiters = self.0.borrow_mut().waiters.entry(key.clone()).or_default().clone();
                tokio::select! {
                    () = waiters.notified() => {}
                    spoke = client.stream.fill_buf() => return spoke.map(drop),
                }
            }
        }
        client.reply.push(READY);
        Ok(())
    }
}
