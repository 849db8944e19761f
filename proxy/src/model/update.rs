//! What sources tell the catalog.

use super::{EndpointSlice, Kind, Node, ObjectKey, Service, ServiceCidr};

#[derive(Clone, Debug, PartialEq)]
pub enum Object {
    /// A Service or a ServiceImport.
    Service(Service),
    Slice(EndpointSlice),
    Node(Node),
    ServiceCidr(ServiceCidr),
}

impl Object {
    pub fn key(&self) -> &ObjectKey {
        match self {
            Self::Service(service) => &service.key,
            Self::Slice(slice) => &slice.key,
            Self::Node(node) => &node.key,
            Self::ServiceCidr(range) => &range.key,
        }
    }
}

/// The objects that one source lists as a whole.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Collection {
    Api(Kind),
    Manifests,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Update {
    Apply(Object),
    Delete(ObjectKey),
    /// A finished list: whatever else the collection held is gone.
    Replace {
        collection: Collection,
        objects: Vec<Object>,
        /// Objects that exist but could not be read; each keeps its last good state.
        unreadable: Vec<ObjectKey>,
        /// False while part of the collection is unknown, such as a file that has never parsed.
        /// Kernel state from an earlier run is kept until every collection has been complete.
        complete: bool,
    },
}
