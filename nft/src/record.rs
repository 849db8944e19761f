//! A rule that records where each client's connection went. It is written over netlink, because
//! nft 1.0.6 aborts on a rule that fills a map with a key or a value of more than 16 bytes.

use std::borrow::Cow;

use nix::libc;

use crate::netlink::Writer;

// From linux/netfilter/nf_tables.h.
const LIST_ELEMENT: u16 = 1;
const EXPRESSION_NAME: u16 = 1;
const EXPRESSION_DATA: u16 = 2;
const FIRST_REGISTER: u32 = 8;
const CT_PORT: u32 = 12;
const CT_IPV4: u32 = 20;
const CT_IPV6: u32 = 22;
const DYNSET_DELETE: u32 = 2;

/// `update @map { ct original daddr . meta l4proto . ct original proto-dst . saddr : daddr . th dport }`
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Record {
    /// A [`SetKind::Learned`](crate::SetKind::Learned) map with that key and value.
    pub map: Cow<'static, str>,
    /// Whether its addresses are IPv6.
    pub ipv6: bool,
    /// How long an element lasts after its last update. With 0, the rule deletes it.
    pub seconds: u32,
}

impl Record {
    pub(crate) fn encode(&self, writer: &mut Writer) {
        let (family, original, source, words) = if self.ipv6 {
            (libc::NFPROTO_IPV6, CT_IPV6, 8, 4)
        } else {
            (libc::NFPROTO_IPV4, CT_IPV4, 12, 1)
        };
        let mut expression = |name, numbers: &[(u16, u32)], rest: &dyn Fn(&mut Writer)| {
            writer.nest(LIST_ELEMENT, |writer| {
                writer.string(EXPRESSION_NAME, name);
                writer.nest(EXPRESSION_DATA, |writer| {
                    for (kind, number) in numbers {
                        writer.attribute(*kind, &number.to_be_bytes());
                    }
                    rest(writer);
                });
            });
        };
        let (network, transport) = (
            libc::NFT_PAYLOAD_NETWORK_HEADER as u32,
            libc::NFT_PAYLOAD_TRANSPORT_HEADER as u32,
        );
        // A load takes a register and a key, or a register, a header, an offset and a length.
        let load = |register, key: i32| [(1, register), (2, key as u32)];
        let payload = |register, header, offset, length| {
            [(1, register), (2, header), (3, offset), (4, length)]
        };
        let original_direction = |writer: &mut Writer| writer.attribute(3, &[0]);
        let (key, value) = (FIRST_REGISTER, FIRST_REGISTER + 2 * words + 2);
        let size = 4 * words;

        expression("meta", &load(key, libc::NFT_META_NFPROTO), &|_| {});
        expression("cmp", &load(key, libc::NFT_CMP_EQ), &|writer| {
            writer.nest(3, |writer| writer.attribute(1, &[family as u8]));
        });
        expression("ct", &[(1, key), (2, original)], &original_direction);
        expression("meta", &load(key + words, libc::NFT_META_L4PROTO), &|_| {});
        expression(
            "ct",
            &[(1, key + words + 1), (2, CT_PORT)],
            &original_direction,
        );
        expression(
            "payload",
            &payload(key + words + 2, network, source, size),
            &|_| {},
        );
        expression(
            "payload",
            &payload(value, network, source + size, size),
            &|_| {},
        );
        expression("payload", &payload(value + words, transport, 2, 2), &|_| {});
        let operation = match self.seconds {
            0 => DYNSET_DELETE,
            _ => libc::NFT_DYNSET_OP_UPDATE as u32,
        };
        let operands = [(3, operation), (4, key), (5, value)];
        expression("dynset", &operands, &|writer| {
            writer.string(1, &self.map);
            if self.seconds > 0 {
                writer.attribute(6, &(u64::from(self.seconds) * 1000).to_be_bytes());
            }
        });
    }
}
