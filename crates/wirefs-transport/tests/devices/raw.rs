//! A client that says what Linux says on connecting, and then sends whatever a test gives it.

use std::collections::HashMap;
use std::net::SocketAddr;
use std::sync::Arc;

use wirefs_proto::rdma::{Body, Header, InlineSizes, Lists, Segment, encode_header};
use wirefs_proto::xdr::Encoder;
use wirefs_verbs::{
    Completion, CompletionQueue, Domain, Endpoint, Event, EventChannel, QueuePair, Role, Sizes,
};

use crate::common::{PATIENCE, wait_until};

const SIZES: Sizes = Sizes {
    least_receives: 4,
    receives: 66,
    receive_bytes: 4096,
    sends: 4,
    send_bytes: 4096,
    send_queue: 16,
};

/// Many connections, which share all that they can.
pub struct RawClient {
    pub pairs: Vec<QueuePair>,
    by_serial: HashMap<u32, usize>,
    channel: Arc<EventChannel>,
    shared: Option<(Arc<Domain>, Arc<CompletionQueue>)>,
}

impl RawClient {
    pub fn connect(server: SocketAddr, connections: usize) -> Self {
        let (pairs, by_serial, shared) = Default::default();
        let mut client = Self { pairs, by_serial, channel: EventChannel::new().unwrap(), shared };
        let sizes = InlineSizes { send_bytes: 4096, receive_bytes: 4096 };
        for index in 0..connections {
            let mut endpoint = Endpoint::new(&client.channel).unwrap();
            endpoint.resolve_address(server, PATIENCE).unwrap();
            let device = endpoint.device().unwrap();
            let (domain, queue) = client.shared.get_or_insert_with(|| {
                let queue = CompletionQueue::new(&device, connections * SIZES.completions());
                (Domain::new(&device, Role::Client).unwrap(), queue.unwrap())
            });
            let mut pair = QueuePair::new(endpoint, domain, queue, SIZES).unwrap();
            // The flag in a client's private data allows invalidation.
            pair.connect(&sizes.encode_as_server(true)).unwrap();
            client.by_serial.insert(pair.serial(), index);
            client.pairs.push(pair);
        }
        let mut established = 0;
        wait_until(|| {
            while let Some((_, event)) = client.channel.next().unwrap() {
                assert!(!matches!(event, Event::Closed(_)), "a connection was refused");
                established += usize::from(matches!(event, Event::Established(_)));
            }
            established == connections
        });
        client
    }

    pub fn send(&mut self, index: usize, credits: u32, lists: &Lists<&[Segment]>, rpc: &[u8]) {
        let (mut header, xid) = (Vec::new(), wirefs_proto::rpc::xid(rpc).unwrap());
        encode_header(&mut Encoder::new(&mut header), xid, credits, lists, true);
        wait_until(|| self.poll().pairs[index].can_send());
        self.pairs[index].send(&[&header, rpc]);
        self.pairs[index].flush().unwrap();
    }

    /// The credits and the inline part of the next message.
    pub fn receive(&mut self, index: usize) -> (u32, Vec<u8>) {
        wait_until(|| self.poll().pairs[index].message().is_some());
        let pair = &mut self.pairs[index];
        let header = Header::decode(pair.message().unwrap()).unwrap();
        let Body::Message { inline: Some(rpc), .. } = header.body else { panic!("{header:?}") };
        let received = (header.credits, rpc.to_vec());
        pair.release_message();
        pair.flush().unwrap();
        received
    }

    pub fn poll(&mut self) -> &mut Self {
        let mut room: [Completion; 32] = Default::default();
        while let completions @ [_, ..] = self.shared.as_ref().unwrap().1.poll(&mut room).unwrap() {
            for completion in completions {
                self.pairs[self.by_serial[&completion.serial()]]
                    .complete(completion, drop)
                    .unwrap();
            }
        }
        self
    }
}
