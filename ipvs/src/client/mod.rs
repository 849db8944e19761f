mod socket;
#[cfg(test)]
mod tests;

use std::{fmt, mem};

use netlink_packet_core::{NLM_F_ACK, NLM_F_DUMP};
use nix::errno::Errno;
use tokio::task::{coop::consume_budget, yield_now};

use self::socket::Socket;
use crate::{
    Error, Info, Request, ServerEntry, ServiceEntry, ServiceId, Timeouts,
    codec::{
        command, control,
        decode::{self, Reply},
        encode::{self, Header, Writer},
    },
};

/// A connection to the IPVS table of one network namespace.
///
/// Dropping any call's future leaves the client usable. A call fails with
/// [`Error::Timeout`] if the kernel stays silent for ten seconds.
pub struct Client {
    socket: Socket,
    family: u16,
    sequence: u32,
    outbox: Vec<u8>,
    /// A call was dropped or failed half way, so replies to it may be queued.
    interrupted: bool,
}

impl Client {
    /// Connects to IPVS in the calling thread's network namespace.
    ///
    /// Fails with [`Error::Unavailable`] or [`Error::PermissionDenied`] if no
    /// other call could work.
    pub async fn connect() -> Result<Self, Error> {
        let mut client = Self::open()?;
        client.find_family().await?;
        client.info().await?;
        Ok(client)
    }

    /// It is of no use before [`Self::find_family`].
    pub(crate) fn open() -> Result<Self, Error> {
        Ok(Self::new(Socket::open()?))
    }

    /// Asks for the number that generic netlink has given IPVS, unless it is known.
    pub(crate) async fn find_family(&mut self) -> Result<(), Error> {
        if self.family == control::FAMILY {
            self.family = self
                .get(
                    control::GET_FAMILY,
                    |writer| writer.family_name(),
                    decode::family_id,
                )
                .await?;
        }
        Ok(())
    }

    fn new(socket: Socket) -> Self {
        Self {
            socket,
            family: control::FAMILY,
            sequence: 0,
            outbox: Vec::new(),
            interrupted: false,
        }
    }

    /// Applies any number of requests in order, and returns those that the
    /// kernel refused, by ascending index.
    ///
    /// This is no transaction: a refusal neither stops nor undoes the others.
    /// After an `Err`, or if the future is dropped, an unknown number of the
    /// leading requests have been applied.
    pub async fn apply(&mut self, requests: &[Request]) -> Result<Vec<(usize, Error)>, Error> {
        let mut refused = Vec::new();
        let batch_len = self.socket.batch_len;
        for (number, batch) in requests.chunks(batch_len).enumerate() {
            if number > 0 {
                yield_now().await;
            }
            self.apply_batch(batch, number * batch_len, &mut refused)
                .await?;
        }
        Ok(refused)
    }

    /// Lists all virtual servers, in no particular order.
    ///
    /// The kernel takes no snapshot: if another program changes the table
    /// meanwhile, in any namespace, an entry can be missed or listed twice.
    pub async fn services(&mut self) -> Result<Vec<ServiceEntry>, Error> {
        let entries = self
            .call(command::GET_SERVICE, NLM_F_DUMP, |_| {}, decode::service)
            .await?;
        Ok(entries.into_iter().flatten().collect())
    }

    /// Reads one virtual server, or `None` if it does not exist.
    pub async fn service(&mut self, id: ServiceId) -> Result<Option<ServiceEntry>, Error> {
        match self
            .get(
                command::GET_SERVICE,
                |writer| writer.select(&id),
                decode::service,
            )
            .await
        {
            Err(Error::NoSuchService) => Ok(None),
            other => other,
        }
    }

    /// Lists a virtual server's real servers, or fails with [`Error::NoSuchService`].
    pub async fn servers(&mut self, id: ServiceId) -> Result<Vec<ServerEntry>, Error> {
        let servers = self
            .call(
                command::GET_DEST,
                NLM_F_DUMP,
                |writer| writer.select(&id),
                decode::server,
            )
            .await?;
        // The kernel answers for a missing service as for an empty one.
        if servers.is_empty() && self.service(id).await?.is_none() {
            return Err(Error::NoSuchService);
        }
        Ok(servers)
    }

    /// Reads the idle timeouts.
    pub async fn timeouts(&mut self) -> Result<Timeouts, Error> {
        self.get(command::GET_CONFIG, |_| {}, decode::timeouts)
            .await
    }

    /// Sets those idle timeouts that are not 0.
    pub async fn set_timeouts(&mut self, timeouts: Timeouts) -> Result<(), Error> {
        self.call(
            command::SET_CONFIG,
            NLM_F_ACK,
            |writer| writer.timeouts(timeouts),
            |_| Ok(()),
        )
        .await?;
        Ok(())
    }

    /// Reads the IPVS version and the size of its connection table.
    pub async fn info(&mut self) -> Result<Info, Error> {
        self.get(command::GET_INFO, |_| {}, decode::info).await
    }

    /// The kernel reports every refusal unasked and answers in order, so one
    /// acknowledgement, of the last request, settles the whole batch.
    async fn apply_batch(
        &mut self,
        batch: &[Request],
        offset: usize,
        refused: &mut Vec<(usize, Error)>,
    ) -> Result<(), Error> {
        let first = self.begin()?;
        let last = batch.len() - 1;
        for (index, request) in batch.iter().enumerate() {
            let header = self.header(if index == last { NLM_F_ACK } else { 0 });
            encode::request(&mut self.outbox, header, request);
        }
        self.exchange(|sequence, reply| {
            let index = sequence.wrapping_sub(first) as usize;
            let (Some(request), Reply::End(result)) = (batch.get(index), reply) else {
                return Ok(false);
            };
            match result {
                Ok(()) => {}
                Err(Errno::EPERM) => return Err(Error::PermissionDenied),
                Err(errno) => refused.push((offset + index, request.error(errno))),
            }
            Ok(index == last)
        })
        .await
    }

    async fn get<T>(
        &mut self,
        command: u8,
        body: impl FnOnce(&mut Writer),
        decode: fn(&[u8]) -> Result<T, Error>,
    ) -> Result<T, Error> {
        let mut entries = self.call(command, NLM_F_ACK, body, decode).await?;
        entries.pop().ok_or(Error::Malformed("reply count"))
    }

    async fn call<T>(
        &mut self,
        command: u8,
        flags: u16,
        body: impl FnOnce(&mut Writer),
        decode: fn(&[u8]) -> Result<T, Error>,
    ) -> Result<Vec<T>, Error> {
        let ours = self.begin()?;
        let header = self.header(flags);
        encode::message(&mut self.outbox, header, command, body);
        let mut entries = Vec::new();
        self.exchange(|sequence, reply| match reply {
            _ if sequence != ours => Ok(false),
            Reply::Data(attributes) => {
                entries.push(decode(attributes)?);
                Ok(false)
            }
            Reply::End(result) => result.map(|()| true).map_err(Error::from_errno),
        })
        .await?;
        Ok(entries)
    }

    /// Starts an exchange and returns its first sequence number.
    fn begin(&mut self) -> Result<u32, Error> {
        if mem::replace(&mut self.interrupted, true) {
            self.socket.drain()?;
        }
        self.outbox.clear();
        Ok(self.sequence)
    }

    fn header(&mut self, flags: u16) -> Header {
        let sequence = self.sequence;
        self.sequence = sequence.wrapping_add(1);
        Header {
            family: self.family,
            flags,
            sequence,
        }
    }

    /// Sends the outbox and passes on replies until `is_last` says so.
    async fn exchange(
        &mut self,
        mut is_last: impl FnMut(u32, Reply) -> Result<bool, Error>,
    ) -> Result<(), Error> {
        self.socket.send(&self.outbox)?;
        loop {
            // Replies are always ready, so a long dump would starve other tasks.
            consume_budget().await;
            let mut datagram = self.socket.receive().await?;
            while !datagram.is_empty() {
                let (sequence, reply) = decode::reply(&mut datagram)?;
                if is_last(sequence, reply)? {
                    self.interrupted = false;
                    return Ok(());
                }
            }
        }
    }
}

impl fmt::Debug for Client {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Client")
            .field("family", &self.family)
            .finish_non_exhaustive()
    }
}
