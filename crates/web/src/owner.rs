//! Whose socket is at the other end of a connection on loopback, as the kernel has it.

use std::net::SocketAddr;

use netlink_packet_core::{NLM_F_REQUEST, NetlinkMessage, NetlinkPayload};
use netlink_packet_sock_diag::SockDiagMessage;
use netlink_packet_sock_diag::constants::{AF_INET, AF_INET6, IPPROTO_TCP, TCP_LISTEN};
use netlink_packet_sock_diag::inet::{ExtensionFlags, InetRequest, SocketId, StateFlags};
use rustix::net::{AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType, netlink};

const ANY_COOKIE: [u8; 8] = [0xff; 8];

/// `None` once they have closed it.
pub(crate) fn uid_at(peer: SocketAddr, local: SocketAddr) -> Option<u32> {
    let mut request = NetlinkMessage::from(SockDiagMessage::InetRequest(InetRequest {
        family: if peer.is_ipv4() { AF_INET } else { AF_INET6 },
        protocol: IPPROTO_TCP,
        extensions: ExtensionFlags::empty(),
        states: StateFlags::all(),
        socket_id: SocketId {
            source_address: peer.ip(),
            source_port: peer.port(),
            destination_address: local.ip(),
            destination_port: local.port(),
            interface_id: 0,
            cookie: ANY_COOKIE,
        },
    }));
    request.header.flags = NLM_F_REQUEST;
    request.finalize();
    let mut buffer = [0; 1024];
    request.serialize(&mut buffer[..request.buffer_len()]);

    let (family, protocol) = (AddressFamily::NETLINK, Some(netlink::SOCK_DIAG));
    let kernel =
        rustix::net::socket_with(family, SocketType::DGRAM, SocketFlags::CLOEXEC, protocol).ok()?;
    rustix::net::send(&kernel, &buffer[..request.buffer_len()], SendFlags::empty()).ok()?;
    // It has answered by the time that it has taken the question.
    let (length, _) = rustix::net::recv(&kernel, &mut buffer, RecvFlags::DONTWAIT).ok()?;
    match NetlinkMessage::deserialize(&buffer[..length]).ok()?.payload {
        // A socket that has been closed passes for root's, and one that is gone for its port's listener.
        NetlinkPayload::InnerMessage(SockDiagMessage::InetResponse(it))
            if it.header.inode != 0 && it.header.state != TCP_LISTEN =>
        {
            Some(it.header.uid)
        }
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use std::net::{TcpListener, TcpStream};

    #[test]
    fn a_socket_has_an_owner_only_until_it_is_closed() {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let local = listener.local_addr().unwrap();
        let client = TcpStream::connect(local).unwrap();
        let (_server, peer) = listener.accept().unwrap();
        assert_eq!(super::uid_at(peer, local), Some(rustix::process::geteuid().as_raw()));
        drop(client);
        assert_eq!(super::uid_at(peer, local), None);
    }
}
