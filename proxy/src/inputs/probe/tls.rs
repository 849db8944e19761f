//! TLS for probes: unverified as in kubelet, or checked against the system's roots.

use std::{
    net::IpAddr,
    sync::{Arc, LazyLock},
};

use rustls::{
    AlertDescription, CertificateError, ClientConfig, DigitallySignedStruct, Error, RootCertStore,
    SignatureScheme,
    client::{
        Resumption,
        danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier},
    },
    crypto::{CryptoProvider, ring},
    pki_types::{CertificateDer, ServerName, UnixTime},
};
use tokio::{net::TcpStream, sync::OnceCell};
use tokio_rustls::{TlsConnector, client::TlsStream};

use super::failure::{Cause, Failure, ProbeResult};
use crate::model::Tls;

#[allow(
    deprecated,
    reason = "a probe has no secret that needs post-quantum key exchange"
)]
pub static PROVIDER: LazyLock<Arc<CryptoProvider>> =
    LazyLock::new(|| Arc::new(ring::default_provider()));

pub const OTHER_PROTOCOL: &str = "the TLS server does not speak the probe's version of HTTP";
/// A server does not say what it missed, so this lists what the kubelet's probes have and ours lack.
const LACKING: &str = "probes cannot use CBC ciphers, P-521 key exchange, or a P-521 certificate under TLS 1.2 or verify=true; \
    let the server use TLS 1.2 or 1.3 with AES-GCM or ChaCha20 and X25519, P-256 or P-384, or use a tcp probe";

pub async fn handshake(
    stream: TcpStream,
    address: IpAddr,
    tls: &Tls,
    alpn: &[u8],
) -> ProbeResult<TlsStream<TcpStream>> {
    let builder = ClientConfig::builder_with_provider(PROVIDER.clone())
        .with_safe_default_protocol_versions()
        .map_err(local)?;
    let builder = if tls.verify {
        builder.with_root_certificates(roots().await?)
    } else {
        builder
            .dangerous()
            .with_custom_certificate_verifier(Arc::new(AnyServer))
    };
    let mut config = builder.with_no_client_auth();
    config.alpn_protocols = vec![alpn.into()];
    config.resumption = Resumption::disabled();
    let name = match &tls.server_name {
        Some(name) => ServerName::try_from(name.clone()).map_err(local)?,
        None => address.into(),
    };
    let connected = TlsConnector::from(Arc::new(config)).connect(name, stream);
    connected.await.map_err(|error| match Failure::from(error) {
        // Some servers close without an alert when they share no cipher.
        Failure {
            cause: Cause::Closed,
            detail,
        } => Cause::Closed.because(format!(
            "{detail} in the TLS handshake; if the server is healthy, note that {LACKING}"
        )),
        failure => failure,
    })
}

pub fn describe(error: &Error) -> String {
    use AlertDescription::{
        CertificateRequired, HandshakeFailure, InsufficientSecurity, NoApplicationProtocol,
        ProtocolVersion,
    };
    match error {
        Error::InvalidCertificate(
            CertificateError::UnsupportedSignatureAlgorithmContext { .. }
            | CertificateError::UnsupportedSignatureAlgorithmForPublicKeyContext { .. },
        ) => "verify=true cannot check the certificate's kind of signature, such as P-521 or SHA-1"
            .into(),
        Error::InvalidCertificate(_) => "the certificate is not valid for this probe".into(),
        Error::AlertReceived(NoApplicationProtocol) => OTHER_PROTOCOL.into(),
        Error::AlertReceived(CertificateRequired) => {
            "the TLS server requires a client certificate; probe another port, or use a tcp probe"
                .into()
        }
        Error::AlertReceived(HandshakeFailure | InsufficientSecurity | ProtocolVersion)
        | Error::PeerIncompatible(_) => format!("the server refuses the TLS handshake: {LACKING}"),
        _ => "the TLS handshake failed".into(),
    }
}

fn local(error: impl ToString) -> Failure {
    Cause::Local.because(error.to_string())
}

/// Read once, on first use.
async fn roots() -> ProbeResult<Arc<RootCertStore>> {
    static ROOTS: OnceCell<Arc<RootCertStore>> = OnceCell::const_new();
    let load = || async {
        let found = tokio::task::spawn_blocking(rustls_native_certs::load_native_certs);
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(found.await.map_err(local)?.certs);
        if roots.is_empty() {
            return Err(local(
                "verify=true finds no root certificates; set SSL_CERT_FILE",
            ));
        }
        Ok(Arc::new(roots))
    };
    ROOTS.get_or_try_init(load).await.cloned()
}

/// Checks no signature either: without a trusted certificate one proves nothing, and checking
/// would fail the old certificate formats that such servers often have.
#[derive(Debug)]
struct AnyServer;

impl ServerCertVerifier for AnyServer {
    fn verify_server_cert(
        &self,
        _: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: &ServerName<'_>,
        _: &[u8],
        _: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        _: &[u8],
        _: &CertificateDer<'_>,
        _: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        Ok(HandshakeSignatureValid::assertion())
    }

    fn verify_tls13_signature(
        &self,
        _: &[u8],
        _: &CertificateDer<'_>,
        _: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        Ok(HandshakeSignatureValid::assertion())
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        let mut schemes = PROVIDER
            .signature_verification_algorithms
            .supported_schemes();
        // ring cannot check it, and need not.
        schemes.push(SignatureScheme::ECDSA_NISTP521_SHA512);
        schemes
    }
}
