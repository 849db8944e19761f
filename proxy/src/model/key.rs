//! How objects are named.

use std::fmt;

/// Text that many objects repeat, such as a namespace or a node's name. One pointer wide.
pub type Name = arcstr::ArcStr;

/// Where an object came from. Objects of different origins never join, so nobody with API access
/// can add backends to a Service that an administrator put in a file.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Origin {
    Api,
    /// A file under `--manifests`; trusted.
    Manifest,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Kind {
    Service,
    ServiceImport,
    EndpointSlice,
    Node,
    ServiceCidr,
}

/// The kinds that a proxy watches.
pub(crate) const KINDS: [Kind; 5] = [
    Kind::Service,
    Kind::EndpointSlice,
    Kind::Node,
    Kind::ServiceImport,
    Kind::ServiceCidr,
];

#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct ObjectKey {
    /// Empty for a Node.
    pub namespace: Name,
    pub name: Name,
    pub kind: Kind,
    pub origin: Origin,
}

/// The key of a Service or a ServiceImport.
pub type ServiceKey = ObjectKey;

impl ObjectKey {
    pub fn new(origin: Origin, kind: Kind, namespace: &str, name: &str) -> Self {
        Self {
            namespace: namespace.into(),
            name: name.into(),
            kind,
            origin,
        }
    }

    /// Another object of the same namespace and origin.
    pub fn sibling(&self, kind: Kind, name: Name) -> Self {
        Self {
            namespace: self.namespace.clone(),
            name,
            kind,
            origin: self.origin,
        }
    }

    /// Whether this is the Service through which pods reach the API server.
    pub fn is_api_service(&self) -> bool {
        self.kind == Kind::Service && &*self.namespace == "default" && &*self.name == "kubernetes"
    }
}

impl fmt::Display for Kind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(self, f)
    }
}

/// `namespace/name`, or the name alone for a Node.
impl fmt::Display for ObjectKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.namespace.is_empty() {
            f.write_str(&self.name)
        } else {
            write!(f, "{}/{}", self.namespace, self.name)
        }
    }
}
