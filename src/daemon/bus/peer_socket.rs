//! Connections of users other than root to one of the daemon's own sockets. There is no bus in between, so this module
//! does the bus's work: it accepts no file descriptors, limits the bytes that a user has in transit, and never waits
//! for a slow reader.

use std::collections::HashMap;
use std::io;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::sync::{Arc, Weak};
use std::time::Duration;

use async_trait::async_trait;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::UnixStream;
use tokio::net::unix::{OwnedReadHalf, OwnedWriteHalf, UCred};
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc};
use zbus::Message;
use zbus::connection::socket::{ReadHalf, Socket, Split, WriteHalf};
use zbus::fdo::ConnectionCredentials;

use crate::host::accounts::groups_of;

/// A user may have 200 requests in the queue of leases.
const CONNECTIONS_OF_A_USER: usize = 208;
/// The most bytes that a user may have in transit: requests that have not fully arrived, and answers that have not been
/// read.
const BYTES_OF_A_USER: usize = 8 << 20;
const WRITE_TIMEOUT: Duration = Duration::from_secs(20);

/// The users who are connected.
#[derive(Default)]
pub struct PeerConnections(HashMap<u32, Weak<Allowance>>);

/// The bytes that a user may still have in transit. Each of the user's connections holds one reference to it, so the
/// reference count is the number of connections.
struct Allowance(Arc<Semaphore>);

/// A user's connection, as a socket for zbus.
pub struct PeerConnection {
    reader: Reader,
    writer: Writer,
}

impl PeerConnections {
    /// Accepts a connection, unless its user has too many.
    pub fn admit(&mut self, stream: UnixStream) -> Option<PeerConnection> {
        let peer = stream.peer_cred().ok()?;
        self.0.retain(|_, allowance| allowance.strong_count() > 0);
        let known = self.0.entry(peer.uid()).or_default();
        if known.strong_count() >= CONNECTIONS_OF_A_USER {
            return None;
        }
        let allowance = known.upgrade().unwrap_or_else(|| Arc::new(Allowance(Semaphore::new(BYTES_OF_A_USER).into())));
        *known = Arc::downgrade(&allowance);

        let (incoming, outgoing) = stream.into_split();
        let (queue, queued) = mpsc::unbounded_channel();
        let bytes = allowance.0.clone();
        tokio::spawn(deliver(queued, outgoing, allowance));
        let peer = Peer::of(&peer);
        Some(PeerConnection {
            reader: Reader { metered: Metered { incoming, bytes: bytes.clone(), charged: None }, peer: peer.clone() },
            writer: Writer { queue: Some(queue), bytes, peer },
        })
    }
}

impl Socket for PeerConnection {
    type ReadHalf = Reader;
    type WriteHalf = Writer;

    fn split(self) -> Split<Reader, Writer> {
        Split::new(self.reader, self.writer)
    }
}

/// Bytes to send, with the part of the user's allowance that they hold until they are sent.
type Outgoing = (Vec<u8>, OwnedSemaphorePermit);

/// Sends what is queued, and then ends the connection.
async fn deliver(mut queued: mpsc::UnboundedReceiver<Outgoing>, mut socket: OwnedWriteHalf, _place: Arc<Allowance>) {
    while let Some((bytes, _charge)) = queued.recv().await
        && let Ok(Ok(())) = tokio::time::timeout(WRITE_TIMEOUT, socket.write_all(&bytes)).await
    {}
    let _ = rustix::net::shutdown(socket.as_ref(), rustix::net::Shutdown::Both);
}

fn charge(allowance: &Arc<Semaphore>, bytes: usize) -> io::Result<OwnedSemaphorePermit> {
    let bytes = bytes.try_into().unwrap_or(u32::MAX);
    allowance.clone().try_acquire_many_owned(bytes).map_err(|_| io::ErrorKind::QuotaExceeded.into())
}

/// The user and the process at the other end.
#[derive(Debug, Clone)]
struct Peer {
    uid: u32,
    pid: Option<u32>,
    groups: Vec<u32>,
}

impl Peer {
    fn of(found: &UCred) -> Self {
        let (uid, pid) = (found.uid(), found.pid().and_then(|pid| pid.try_into().ok()));
        Self { uid, pid, groups: pid.into_iter().flat_map(|pid| groups_of(pid, uid)).chain([found.gid()]).collect() }
    }

    fn credentials(&self) -> ConnectionCredentials {
        let user = ConnectionCredentials::default().set_unix_user_id(self.uid);
        let process = self.pid.into_iter().fold(user, ConnectionCredentials::set_process_id);
        self.groups.iter().copied().fold(process, ConnectionCredentials::add_unix_group_id)
    }
}

/// The receiving half. A message counts against the allowance until all of it has arrived. From then on `Limits` counts
/// it.
#[derive(Debug)]
pub struct Reader {
    metered: Metered,
    peer: Peer,
}

#[derive(Debug)]
struct Metered {
    incoming: OwnedReadHalf,
    bytes: Arc<Semaphore>,
    charged: Option<OwnedSemaphorePermit>,
}

#[async_trait]
impl ReadHalf for Metered {
    async fn recvmsg(&mut self, buffer: &mut [u8]) -> io::Result<(usize, Vec<OwnedFd>)> {
        // With a plain read, the kernel closes any file descriptor that was sent along.
        let read = self.incoming.read(buffer).await?;
        let mut charged = charge(&self.bytes, read)?;
        self.charged.take().into_iter().for_each(|earlier| charged.merge(earlier));
        self.charged = Some(charged);
        Ok((read, Vec::new()))
    }
}

#[async_trait]
impl ReadHalf for Reader {
    async fn receive_message(
        &mut self,
        seq: u64,
        bytes: &mut Vec<u8>,
        fds: &mut Vec<OwnedFd>,
    ) -> zbus::Result<Message> {
        let message = self.metered.receive_message(seq, bytes, fds).await;
        self.metered.charged = None;
        message
    }

    async fn recvmsg(&mut self, buffer: &mut [u8]) -> io::Result<(usize, Vec<OwnedFd>)> {
        self.metered.recvmsg(buffer).await
    }

    async fn peer_credentials(&mut self) -> io::Result<ConnectionCredentials> {
        Ok(self.peer.credentials())
    }
}

/// The sending half. It only queues an answer, because the calls of all other users wait until that answer counts as
/// sent.
#[derive(Debug)]
pub struct Writer {
    queue: Option<mpsc::UnboundedSender<Outgoing>>,
    bytes: Arc<Semaphore>,
    peer: Peer,
}

#[async_trait]
impl WriteHalf for Writer {
    async fn sendmsg(&mut self, buffer: &[u8], _fds: &[BorrowedFd<'_>]) -> io::Result<usize> {
        let charged = charge(&self.bytes, buffer.len()).inspect_err(|_| self.queue = None)?;
        let sent = self.queue.as_ref().and_then(|queue| queue.send((buffer.to_vec(), charged)).ok());
        sent.map(|()| buffer.len()).ok_or(io::ErrorKind::BrokenPipe.into())
    }

    async fn close(&mut self) -> io::Result<()> {
        self.queue = None;
        Ok(())
    }

    async fn peer_credentials(&mut self) -> io::Result<ConnectionCredentials> {
        Ok(self.peer.credentials())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn connect(peers: &mut PeerConnections) -> (UnixStream, Option<PeerConnection>) {
        let (client, server) = UnixStream::pair().unwrap();
        (client, peers.admit(server))
    }

    #[tokio::test]
    async fn a_user_has_only_so_many_connections_and_gets_a_closed_one_back() {
        let mut peers = PeerConnections::default();
        let mut open: Vec<_> = (0..CONNECTIONS_OF_A_USER).map(|_| connect(&mut peers)).collect();
        assert!(open.iter().all(|(_, connection)| connection.is_some()) && connect(&mut peers).1.is_none());
        let (mut client, _) = open.pop().unwrap();
        assert_eq!(client.read(&mut [0]).await.unwrap(), 0);
        assert!(connect(&mut peers).1.is_some());
    }

    #[tokio::test]
    async fn a_peer_connection_has_the_groups_of_its_process() {
        let (_client, connection) = connect(&mut PeerConnections::default());
        let credentials = connection.unwrap().reader.peer_credentials().await.unwrap();
        let own = rustix::process::getgroups().unwrap().into_iter().chain([rustix::process::getegid()]);
        assert!(own.map(|gid| gid.as_raw()).all(|gid| credentials.unix_group_ids().unwrap().contains(&gid)));
    }

    #[tokio::test]
    async fn a_client_that_does_not_read_is_never_waited_for_and_loses_its_connection() {
        let (_client, connection) = connect(&mut PeerConnections::default());
        let (mut writer, answer) = (connection.unwrap().writer, vec![0; BYTES_OF_A_USER / 8]);
        for _ in 0..8 {
            writer.sendmsg(&answer, &[]).await.unwrap();
        }
        assert_eq!(writer.sendmsg(&answer, &[]).await.unwrap_err().kind(), io::ErrorKind::QuotaExceeded);
        assert!(writer.queue.is_none());
    }

    #[tokio::test]
    async fn a_message_is_charged_only_until_it_is_whole_and_one_past_the_limit_is_refused() {
        let (mut client, connection) = connect(&mut PeerConnections::default());
        tokio::spawn(async move {
            for size in [BYTES_OF_A_USER * 2 / 3, BYTES_OF_A_USER * 2 / 3, BYTES_OF_A_USER] {
                let message = Message::method_call("/", "Plan").build(&"a".repeat(size)).unwrap();
                let _ = client.write_all(message.data()).await;
            }
        });
        let PeerConnection { mut reader, writer: _keeps_it_open } = connection.unwrap();
        for is_taken in [true, true, false] {
            assert_eq!(reader.receive_message(1, &mut Vec::new(), &mut Vec::new()).await.is_ok(), is_taken);
        }
    }
}
