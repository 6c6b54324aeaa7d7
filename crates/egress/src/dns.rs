//! The actor's resolver. It asks no other server, so a query carries nothing out, unless the policy allows all.

use std::io;
use std::net::{IpAddr, Ipv4Addr};
use std::time::Duration;

use futures::{StreamExt, stream};
use hibernal_proxy::{Refusal, Socket};
use hickory_proto::op::{Message, MessageType, OpCode, ResponseCode};
use hickory_proto::rr::{RData, Record, RecordType};
use http::StatusCode;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::UdpSocket;
use tokio::time::timeout;

use crate::audit::{Audit, quoted};
use crate::exit::{State, forbidden};
use crate::policy::host_name;

const TTL_SECONDS: u32 = 5;
const LONGEST_QUERY: usize = 1232;
const QUERIES_AT_ONCE: usize = 64;
/// With a name of any length, this many still fit a datagram of 512 bytes.
const MOST_ANSWERS: usize = 8;
const IDLE_TIMEOUT: Duration = Duration::from_secs(10);

pub async fn serve_datagrams(exit: &State, socket: std::net::UdpSocket) -> io::Result<()> {
    socket.set_nonblocking(true)?;
    let socket = &UdpSocket::from_std(socket)?;
    let received = stream::repeat(()).filter_map(|()| async {
        socket.readable().await.ok()?;
        let mut query = Vec::with_capacity(LONGEST_QUERY);
        socket.recv_buf_from(&mut query).await.ok().map(|(_, client)| (query, client))
    });
    let serve = |(query, client): (Vec<u8>, _)| async move {
        if let Some(reply) = answer(exit, &query).await {
            // The client asks again.
            let _ = socket.send_to(&reply, client).await;
        }
    };
    received.for_each_concurrent(QUERIES_AT_ONCE, serve).await;
    Ok(())
}

pub async fn serve_stream(exit: &State, mut client: Socket) -> io::Result<()> {
    loop {
        let exchange = async {
            let mut query = vec![0; client.read_u16().await?.into()];
            client.read_exact(&mut query).await?;
            let reply = answer(exit, &query).await.ok_or(io::ErrorKind::InvalidData)?;
            client.write_all(&[&(reply.len() as u16).to_be_bytes()[..], &reply].concat()).await
        };
        timeout(IDLE_TIMEOUT, exchange).await??;
    }
}

async fn answer(exit: &State, query: &[u8]) -> Option<Vec<u8>> {
    reply_to(query, &exit.audit, async |name| addresses(exit, name).await).await
}

async fn reply_to(
    query: &[u8],
    audit: &Audit,
    look_up: impl AsyncFnOnce(&str) -> Result<Vec<Ipv4Addr>, Refusal>,
) -> Option<Vec<u8>> {
    let query = Message::from_vec(query).ok().filter(|it| it.metadata.message_type == MessageType::Query)?;
    let mut reply = Message::response(query.metadata.id, query.metadata.op_code);
    reply.metadata.recursion_desired = query.metadata.recursion_desired;
    reply.metadata.recursion_available = true;
    let ([question], OpCode::Query) = (&query.queries[..], query.metadata.op_code) else {
        reply.metadata.response_code = ResponseCode::NotImp;
        return reply.to_vec().ok();
    };
    reply.add_query(question.clone());

    let name = question.name.to_ascii();
    let what = format!("dns {}", quoted(name.trim_end_matches('.')));
    match look_up(&name).await {
        Ok(addresses) => {
            audit.allow(what);
            let record = |address| {
                Record::from_rdata(question.name.clone(), TTL_SECONDS, RData::A(Ipv4Addr::into(address)))
            };
            reply.add_answers(
                addresses.into_iter().filter(|_| question.query_type == RecordType::A).map(record),
            );
        }
        Err(refusal) => {
            audit.deny(what, &refusal);
            let is_final = refusal.status == StatusCode::FORBIDDEN;
            reply.metadata.response_code =
                if is_final { ResponseCode::NXDomain } else { ResponseCode::ServFail };
        }
    }
    reply.to_vec().ok()
}

async fn addresses(exit: &State, name: &str) -> Result<Vec<Ipv4Addr>, Refusal> {
    let (name, (policy, _)) = (host_name(name)?, exit.policy().await?);
    if !policy.allows_all {
        let stand_in = policy.stand_in(&name);
        return stand_in
            .map(|it| vec![it])
            .ok_or_else(|| forbidden("no rule of the actor's egress policy has this name"));
    }
    let found = exit.resolve(&name).await.map_err(|refusal| forbidden(refusal.reason))?;
    let open = found.iter().filter(|address| exit.egress.addresses.check(**address, 0).is_ok());
    let open: Vec<_> =
        open.filter_map(|it| if let IpAddr::V4(ip) = it.ip { Some(ip) } else { None }).collect();
    match open.len() {
        0 => Err(forbidden("it has no IPv4 address that actors may reach")),
        _ => Ok(open.into_iter().take(MOST_ANSWERS).collect()),
    }
}

#[cfg(test)]
mod fuzz;
