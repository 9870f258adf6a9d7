//! TLS 1.3 with a throwaway key. The token's proof, which is bound to the session, says who is at the other end.

use std::sync::{Arc, LazyLock};

use ring::signature::{ED25519, Ed25519KeyPair, KeyPair, UnparsedPublicKey};
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::pki_types::{CertificateDer, PrivatePkcs8KeyDer, ServerName, UnixTime};
use rustls::sign::{CertifiedKey, SingleCertAndKey};
use rustls::{
    ClientConfig, ClientConnection, Connection, DigitallySignedStruct, Error, ServerConfig, ServerConnection,
    SignatureScheme,
};

/// Takes any key, and checks that the other end holds it.
#[derive(Debug)]
struct AnyKey;

impl ServerCertVerifier for AnyKey {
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
        Err(rustls::PeerIncompatible::Tls12NotOffered.into())
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        key: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        let verified = UnparsedPublicKey::new(&ED25519, key).verify(message, signed.signature());
        verified
            .map(|()| HandshakeSignatureValid::assertion())
            .map_err(|_| rustls::CertificateError::BadSignature.into())
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        vec![SignatureScheme::ED25519]
    }
}

// This uses `ring`. `aws-lc-rs` has post-quantum key exchange, but takes minutes to build.
#[allow(deprecated)]
fn configure() -> Result<(Arc<ClientConfig>, Arc<ServerConfig>), Error> {
    let (provider, versions) = (Arc::new(rustls::crypto::ring::default_provider()), &[&rustls::version::TLS13]);
    let client = ClientConfig::builder_with_provider(provider.clone()).with_protocol_versions(versions)?;
    let mut client = client.dangerous().with_custom_certificate_verifier(Arc::new(AnyKey)).with_no_client_auth();
    client.resumption = rustls::client::Resumption::disabled();

    let private =
        Ed25519KeyPair::generate_pkcs8(&ring::rand::SystemRandom::new()).map_err(|_| Error::FailedToGetRandomBytes)?;
    let pair = Ed25519KeyPair::from_pkcs8(private.as_ref()).map_err(|error| Error::General(error.to_string()))?;
    let signer = provider.key_provider.load_private_key(PrivatePkcs8KeyDer::from(private.as_ref().to_vec()).into())?;
    let key = CertifiedKey::new(vec![pair.public_key().as_ref().to_vec().into()], signer);
    let server = ServerConfig::builder_with_provider(provider).with_protocol_versions(versions)?;
    let mut server = server.with_no_client_auth().with_cert_resolver(Arc::new(SingleCertAndKey::from(key)));
    server.send_tls13_tickets = 0;
    Ok((Arc::new(client), Arc::new(server)))
}

pub(crate) fn start(dials: bool) -> Result<Connection, Error> {
    type Configs = Result<(Arc<ClientConfig>, Arc<ServerConfig>), Error>;
    static CONFIGS: LazyLock<Configs> = LazyLock::new(configure);
    let (client, server) = CONFIGS.clone()?;
    let mut connection: Connection = match dials {
        true => ClientConnection::new(client, std::net::Ipv4Addr::UNSPECIFIED.into())?.into(),
        false => ServerConnection::new(server)?.into(),
    };
    // The channel empties this buffer after each write, and the channel's owner limits how much is written.
    connection.set_buffer_limit(None);
    Ok(connection)
}
