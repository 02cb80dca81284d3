//! A folder of keys and certificates.

use std::io::Read;
use std::path::PathBuf;
use std::process::Output;
use std::sync::Arc;

use allhands::Config;
use allhands::federated::{Hub, HubConfig};
use rcgen::{BasicConstraints, CertificateParams, DnType, IsCa, Issuer, KeyPair};
use tempfile::TempDir;
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::pki_types::{CertificateDer, PrivateKeyDer};
use tokio_rustls::rustls::{self, ClientConfig, ClientConnection, RootCertStore};

use crate::command::allhands;

/// A certificate is valid from the start of the first year to the start of the second.
pub type Years = [i32; 2];
pub type Signer = Issuer<'static, KeyPair>;

pub const IN_DATE: Years = [2000, 4000];
pub const EXPIRED: Years = [2000, 2001];
pub const NOT_YET_VALID: Years = [3999, 4000];

pub struct Folder(pub TempDir);

impl Folder {
    pub fn empty() -> Self {
        Self(TempDir::new().unwrap())
    }

    pub fn with_certs(args: &str) -> Self {
        let folder = Self::empty();
        assert!(folder.certs(args).status.success());
        folder
    }

    pub fn certs(&self, args: &str) -> Output {
        allhands(&format!("certs --out . {args}")).current_dir(&self.0).output().unwrap()
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub fn write(&self, name: &str, text: impl AsRef<[u8]>) {
        std::fs::write(self.path(name), text).unwrap();
    }

    /// Writes a certificate for 127.0.0.1 and its key. Without an issuer it is a CA's own.
    pub fn issue(&self, name: &str, [first, last]: Years, issuer: Option<&Signer>) -> Signer {
        let mut params = CertificateParams::new(["127.0.0.1".to_owned()]).unwrap();
        params.distinguished_name.push(DnType::CommonName, name);
        params.not_before = rcgen::date_time_ymd(first, 1, 1);
        params.not_after = rcgen::date_time_ymd(last, 1, 1);
        let key = KeyPair::generate().unwrap();
        let certificate = match issuer {
            Some(issuer) => params.signed_by(&key, issuer),
            None => {
                params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
                params.self_signed(&key)
            }
        };
        self.write(&format!("{name}.pem"), certificate.unwrap().pem());
        self.write(&format!("{name}-key.pem"), key.serialize_pem());
        Issuer::new(params, key)
    }

    /// Adds the certificate of this name to those that are trusted.
    pub fn also_trust(&self, name: &str) {
        let files = ["ca", name].map(|it| std::fs::read(self.path(&format!("{it}.pem"))).unwrap());
        self.write("ca.pem", files.concat());
    }

    /// What the hub answers to a client that shows this certificate without checking it first.
    pub fn refusal_of(&self, name: &str, hub: &Hub) -> String {
        let certificate = |name: &str| CertificateDer::from_pem_file(self.path(name)).unwrap();
        let key = PrivateKeyDer::from_pem_file(self.path(&format!("{name}-key.pem"))).unwrap();
        let mut roots = RootCertStore::empty();
        roots.add(certificate("ca.pem")).unwrap();
        #[allow(deprecated, reason = "ring is the one provider that is built")]
        let provider = Arc::new(rustls::crypto::ring::default_provider());
        let config = ClientConfig::builder_with_provider(provider);
        let config =
            config.with_safe_default_protocol_versions().unwrap().with_root_certificates(roots);
        let config = config.with_client_auth_cert(vec![certificate(&format!("{name}.pem"))], key);
        let client = ClientConnection::new(Arc::new(config.unwrap()), hub.address().ip().into());
        let socket = std::net::TcpStream::connect(hub.address()).unwrap();
        let answer = rustls::StreamOwned::new(client.unwrap(), socket).read(&mut [0]);
        answer.unwrap_err().to_string()
    }

    pub fn hub(&self, world_size: usize) -> HubConfig {
        let [certificate, key, ca] =
            ["server.pem", "server-key.pem", "ca.pem"].map(|it| self.path(it));
        HubConfig::new(world_size).tls(certificate, key, ca)
    }

    /// Trusts this folder's CA, and shows the certificate of this name.
    pub fn as_holder(&self, name: &str, config: Config) -> Config {
        config
            .federated_server_cert_path(self.path("ca.pem"))
            .federated_client_key_path(self.path(&format!("{name}-key.pem")))
            .federated_client_cert_path(self.path(&format!("{name}.pem")))
    }
}
