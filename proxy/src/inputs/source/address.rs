//! Addresses and ranges, read as Kubernetes reads them.

use std::net::{IpAddr, Ipv4Addr};

use ipnet::IpNet;

/// Leading zeros are decimal, and an IPv4-mapped address is its IPv4 address.
pub fn parse_ip(text: &str) -> Option<IpAddr> {
    let text = text.trim();
    match text.parse::<IpAddr>() {
        Ok(address) => Some(address.to_canonical()),
        Err(_) => {
            let quad = text.strip_prefix("::ffff:").unwrap_or(text);
            padded_quad(quad).map(IpAddr::V4)
        }
    }
}

fn padded_quad(text: &str) -> Option<Ipv4Addr> {
    let mut parts = text.split('.');
    let mut octets = [0; 4];
    for octet in &mut octets {
        *octet = decimal(parts.next()?)?;
    }
    parts.next().is_none().then(|| octets.into())
}

fn decimal(text: &str) -> Option<u8> {
    text.parse().ok().filter(|_| !text.starts_with('+'))
}

/// Host bits are dropped.
pub fn parse_cidr(text: &str) -> Option<IpNet> {
    let (written, length) = text.trim().split_once('/')?;
    let address = parse_ip(written)?;
    let mapped = address.is_ipv4() && written.contains(':');
    let length = decimal(length)?.checked_sub(if mapped { 96 } else { 0 })?;
    Some(IpNet::new(address, length).ok()?.trunc())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn addresses_are_canonical() {
        for text in [
            "10.0.0.10",
            " 010.000.0.010 ",
            "::ffff:10.0.0.10",
            "::FFFF:a00:a",
        ] {
            assert_eq!(parse_ip(text), Some([10, 0, 0, 10].into()), "{text}");
        }
        for text in [
            "",
            "10.0.0",
            "10.0.0.1.2",
            "10.0.0.256",
            "+1.0.0.1",
            "fe80::1%eth0",
        ] {
            assert_eq!(parse_ip(text), None, "{text}");
        }
    }

    #[test]
    fn ranges_lose_host_bits_and_mapping() {
        for text in ["10.1.2.3/16", " 010.1.0.0/016", "::ffff:10.1.0.0/112"] {
            assert_eq!(parse_cidr(text), "10.1.0.0/16".parse().ok(), "{text}");
        }
        for text in ["10.1.0.0", "10.1.0.0/33", "::ffff:10.1.0.0/8"] {
            assert_eq!(parse_cidr(text), None, "{text}");
        }
    }
}
