//! The `ports` of Services, ServiceImports and EndpointSlices.

use serde::Deserialize;

use super::{
    field::{Field, List, Problems, keywords, mappings},
    intern::intern,
};
use crate::model::{Name, Origin, Protocol, ServicePort, SlicePort};

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct WirePort {
    name: Field<Name>,
    protocol: Field<Protocol>,
    port: Field<u16>,
    target_port: Field<u16>,
    node_port: Field<u16>,
}

mappings!(WirePort);
keywords!(Protocol, "TCP, UDP or SCTP", {
    "TCP" => Protocol::Tcp, "UDP" => Protocol::Udp, "SCTP" => Protocol::Sctp,
});

pub fn service_ports(
    list: List<WirePort>,
    node_ports: bool,
    problems: &mut Problems,
) -> Box<[ServicePort]> {
    let mut seen = std::collections::HashSet::new();
    let mut ports = Vec::new();
    for port in problems.items(list, "spec.ports") {
        let port = service_port(port, node_ports, problems);
        let Some(port) = problems.keep(port) else {
            continue;
        };
        if seen.insert((port.port, port.protocol)) {
            ports.push(port);
        } else {
            let (number, protocol) = (port.port, port.protocol);
            problems.add(format!(
                "spec.ports lists {number}/{protocol} twice; the first counts"
            ));
        }
    }
    ports.into()
}

fn service_port(
    port: WirePort,
    node_ports: bool,
    problems: &mut Problems,
) -> Result<ServicePort, String> {
    let number = port.port.required("spec.ports[].port")?;
    if number == 0 {
        return Err("spec.ports[].port is 0; expected a port number from 1 to 65535".to_owned());
    }
    let name = port.name.optional("spec.ports[].name")?;
    let protocol = port.protocol.optional("spec.ports[].protocol")?;
    let node_port = problems.value(port.node_port, "spec.ports[].nodePort");
    // A port's name is valid here and always has a letter; only the slice controller reads it.
    let target_port = match port.target_port {
        Field::Bad(found) if found.contains(char::is_alphabetic) => None,
        number => number.optional("spec.ports[].targetPort")?,
    };
    Ok(ServicePort {
        name: name.unwrap_or_else(|| intern("")),
        protocol: protocol.unwrap_or(Protocol::Tcp),
        port: number,
        target_port: target_port.filter(|&port| port != 0),
        node_port: node_port.filter(|&port| node_ports && port != 0),
    })
}

pub fn slice_ports(
    list: List<WirePort>,
    origin: Origin,
    problems: &mut Problems,
) -> Box<[SlicePort]> {
    let ports = problems.items(list, "ports").into_iter();
    ports
        .filter_map(|port| problems.keep(slice_port(port, origin)).flatten())
        .collect()
}

fn slice_port(port: WirePort, origin: Origin) -> Result<Option<SlicePort>, String> {
    let protocol = port.protocol.optional("ports[].protocol")?;
    let number = port
        .port
        .optional("ports[].port")?
        .filter(|&port| port != 0);
    // A port with no name is dropped, but a file has not been through the API server's defaults.
    let name = port.name.optional("ports[].name")?;
    let name = name.or_else(|| (origin == Origin::Manifest).then(|| intern("")));
    Ok(name.zip(number).map(|(name, port)| SlicePort {
        name,
        protocol: protocol.unwrap_or(Protocol::Tcp),
        port,
    }))
}
