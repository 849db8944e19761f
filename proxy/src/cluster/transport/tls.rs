//! Certificates and keys, from PEM text to what rustls needs.

use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use kube::{Config, client::ConfigExt};
use rustls::{
    ClientConfig, RootCertStore,
    crypto::ring::sign::any_supported_type,
    pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
    sign::{CertifiedKey, SingleCertAndKey},
};

use super::TransportSettings;

#[derive(Clone, PartialEq)]
pub(in crate::cluster) struct Pem {
    /// Names it in an error.
    pub origin: String,
    pub text: Vec<u8>,
}

#[derive(Clone, PartialEq)]
pub(in crate::cluster) struct ClientIdentity {
    pub certificate: Pem,
    pub key: Pem,
}

pub(super) fn client_config(settings: &TransportSettings) -> Result<ClientConfig> {
    let proxy = settings.proxy.iter().map(|proxy| &proxy.url);
    let uses_tls = (proxy.chain([&settings.server])).any(|url| url.scheme_str() == Some("https"));
    let mut config = Config::new(settings.server.clone());
    config.accept_invalid_certs = settings.insecure;
    config.root_cert = match uses_tls && !settings.insecure {
        true => settings.authority.as_ref().map(authorities).transpose()?,
        // Spares reading the system's, which an image may not have.
        false => Some(Vec::new()),
    };
    let mut tls = (config.rustls_client_config())
        .context("cannot read the system's certificate authorities; set certificate-authority")?;
    if let Some(identity) = &settings.identity {
        tls.client_auth_cert_resolver = Arc::new(SingleCertAndKey::from(identity.certified()?));
    }
    Ok(tls)
}

/// One that cannot be used does not spoil the rest of a bundle.
fn authorities(bundle: &Pem) -> Result<Vec<Vec<u8>>> {
    let usable: Vec<_> = (CertificateDer::pem_slice_iter(&bundle.text).flatten())
        .filter(|certificate| RootCertStore::empty().add(certificate.clone()).is_ok())
        .map(|certificate| certificate.to_vec())
        .collect();
    ensure!(
        !usable.is_empty(),
        "{} holds no certificate; give it the cluster's authority, as PEM",
        bundle.origin
    );
    Ok(usable)
}

impl ClientIdentity {
    /// The certificate is for the server to judge. rustls would parse it only to compare its public
    /// key, and fail at version 1, so that key is looked for among its bytes.
    fn certified(&self) -> Result<CertifiedKey> {
        let (certificate, key) = (&self.certificate.origin, &self.key.origin);
        let chain: Vec<_> =
            (CertificateDer::pem_slice_iter(&self.certificate.text).flatten()).collect();
        let leaf = chain
            .first()
            .with_context(|| format!("{certificate} holds no certificate; give it one, as PEM"))?;
        let secret = PrivateKeyDer::from_pem_slice(&self.key.text).ok();
        let secret = secret.with_context(|| {
            format!("{key} holds no private key; give it one, as PEM and without a passphrase")
        })?;
        let signer = any_supported_type(&secret).ok().with_context(|| {
            format!(
                "{key} is of a kind that portway's TLS library cannot sign with, such as P-521 or \
                 RSA of under 2048 bits; issue the certificate for a key of RSA 2048 to 4096, \
                 P-256, P-384 or Ed25519"
            )
        })?;
        let holds = |public: &[u8]| leaf.windows(public.len()).any(|bytes| bytes == public);
        ensure!(
            signer.public_key().is_none_or(|public| holds(&public)),
            "{key} is not the key of {certificate}; replace the two together"
        );
        Ok(CertifiedKey::new(chain, signer))
    }
}
