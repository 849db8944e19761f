//! Why portway and the API server do not trust each other, in words for an operator.

use std::{error::Error, io};

use rustls::{AlertDescription as Alert, CertificateError as Fault, Error as Tls};

/// A failure that waiting does not cure, but other credentials or certificates may.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{cause}; {remedy}")]
pub(crate) struct Rejection {
    pub cause: String,
    pub remedy: String,
}

impl Rejection {
    /// `source` names where the credentials came from.
    pub(super) fn unauthorized(source: &str) -> Self {
        Self {
            cause: format!("the API server refuses the credentials of {source} (401 Unauthorized)"),
            remedy: "renew the token or the client certificate, which portway then reads by itself"
                .to_owned(),
        }
    }

    /// `None` unless TLS is what failed.
    pub(super) fn of_tls(error: &(dyn Error + 'static), peer: &str) -> Option<Self> {
        // The `source` of an I/O error skips the error that it wraps.
        let mut causes = std::iter::successors(Some(error), |&error| {
            match error.downcast_ref::<io::Error>() {
                Some(error) => error.get_ref().map(|inner| inner as _),
                None => error.source(),
            }
        });
        causes.find_map(|error| {
            let found = error.downcast_ref::<Tls>().map(|error| Self {
                cause: format!("TLS with {peer} fails ({error})"),
                remedy: remedy(error).to_owned(),
            });
            // The way through a proxy has made one already.
            found.or_else(|| error.downcast_ref::<Self>().cloned())
        })
    }
}

fn remedy(error: &Tls) -> &'static str {
    match error {
        Tls::InvalidCertificate(Fault::UnknownIssuer | Fault::BadSignature) => {
            "put the authority that signed the server's certificate in certificate-authority"
        }
        Tls::InvalidCertificate(Fault::NotValidForName | Fault::NotValidForNameContext { .. }) => {
            "use an address that the server's certificate has, or set tls-server-name to one"
        }
        Tls::InvalidCertificate(
            Fault::ExpiredContext { .. } | Fault::NotValidYetContext { .. },
        ) => "check this node's clock, or renew the server's certificate",
        Tls::InvalidCertificate(_) => {
            "give the server an X.509 v3 certificate that is not itself an authority, with no P-521 \
             key or SHA-1 signature in its chain, since portway's TLS library takes no other"
        }
        Tls::PeerIncompatible(_)
        | Tls::AlertReceived(
            Alert::HandshakeFailure | Alert::ProtocolVersion | Alert::InsufficientSecurity,
        ) => {
            "let the server offer TLS 1.3, or 1.2 with ECDHE and AES-GCM or ChaCha20, with a key \
             other than P-521, since portway's TLS library has no other"
        }
        Tls::AlertReceived(_) => "check that the server takes the client certificate, or renew it",
        _ => "check that the address is the API server's, and that it speaks HTTPS there",
    }
}
