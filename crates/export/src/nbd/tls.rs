//! A server's certificates.

use std::fmt;
use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use rmi_io::raw::off_reactor;
use rustls::client::verify_server_cert_signed_by_trust_anchor;
use rustls::crypto::CryptoProvider;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, CertificateRevocationListDer, PrivateKeyDer, UnixTime};
use rustls::server::danger::ClientCertVerifier;
use rustls::server::{ParsedCertificate, VerifierBuilderError, WebPkiClientVerifier};
use rustls::sign::{CertifiedKey, SingleCertAndKey};
use rustls::{RootCertStore, ServerConfig};

use crate::engine::{could_not, invalid};

const LONGEST_FILE: u64 = 4 << 20;

/// The certificates for [`ServerBuilder::tls`](super::ServerBuilder::tls).
#[derive(Clone)]
pub struct Tls {
    folder: PathBuf,
    identity: Arc<CertifiedKey>,
    /// `None` if there is no authority.
    verifier: Option<Arc<dyn ClientCertVerifier>>,
}

/// Every section of a file that is a `T`, of which there must be one.
fn read_pem<T: PemObject>(path: &Path, what: &str) -> io::Result<Vec<T>> {
    let read = || {
        let mut bytes = Vec::new();
        File::open(path)?
            .take(LONGEST_FILE + 1)
            .read_to_end(&mut bytes)?;
        if bytes.len() as u64 > LONGEST_FILE {
            return Err(invalid("it is longer than 4 MiB"));
        }
        let text = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&bytes);
        match T::pem_slice_iter(text).collect::<Result<Vec<T>, _>>() {
            Ok(sections) if !sections.is_empty() => Ok(sections),
            Ok(_) => Err(invalid(format!(
                "it has no {what} in plain PEM form, as UTF-8 text"
            ))),
            Err(error) => Err(invalid(format!(
                "its PEM is damaged, or has a password: {error}"
            ))),
        }
    };
    read().map_err(|error| could_not(format_args!("use {}", path.display()), error))
}

/// Like [`read_pem`], but a file that is not there at all has no sections.
fn read_optional_pem<T: PemObject>(path: &Path, what: &str) -> io::Result<Vec<T>> {
    match path.symlink_metadata() {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(Vec::new()),
        _ => read_pem(path, what),
    }
}

/// An error of rustls, in words that say what to do where there are some.
pub(super) fn explain(error: &rustls::Error) -> String {
    use rustls::CertRevocationListError::ParseError;
    let text = error.to_string();
    match error {
        // rustls has no variant for this.
        _ if text.contains("UnsupportedCertVersion") => {
            "the certificate is of version 1; issue it with an extension, such as subjectAltName"
        }
        rustls::Error::NoCertificatesPresented => {
            "the client sent no certificate; clients withhold one that ca-cert.pem has not signed, or whose key \
             is of a kind that this server lacks"
        }
        rustls::Error::InvalidCertRevocationList(ParseError) => {
            "the list is damaged, or of version 1; issue it with a CRL number"
        }
        _ => return text,
    }
    .to_owned()
}

/// Fails if no client would take the certificate, whoever has signed it.
fn check_dates_and_purpose(
    certificate: &CertificateDer<'_>,
    provider: &CryptoProvider,
) -> Result<(), String> {
    use rustls::CertificateError as Fault;
    let parsed = ParsedCertificate::try_from(certificate).map_err(|error| explain(&error))?;
    let (roots, algorithms) = (
        RootCertStore::empty(),
        provider.signature_verification_algorithms.all,
    );
    let cause = match verify_server_cert_signed_by_trust_anchor(
        &parsed,
        &roots,
        &[],
        UnixTime::now(),
        algorithms,
    ) {
        Err(rustls::Error::InvalidCertificate(fault)) => match fault {
            Fault::Expired | Fault::ExpiredContext { .. } => "it has expired",
            Fault::NotValidYet | Fault::NotValidYetContext { .. } => {
                "it is not valid yet; check the clock"
            }
            Fault::InvalidPurpose | Fault::InvalidPurposeContext { .. } => {
                "it is not for use by a server"
            }
            _ => return Ok(()),
        },
        _ => return Ok(()),
    };
    Err(cause.to_owned())
}

/// The ciphers panic without these instructions.
fn has_cipher_instructions() -> bool {
    #[cfg(target_arch = "x86_64")]
    use std::arch::is_x86_feature_detected as has;
    #[cfg(target_arch = "x86_64")]
    return has!("aes") && has!("pclmulqdq") && has!("avx2") && has!("adx") && has!("bmi2");
    #[cfg(target_arch = "aarch64")]
    use std::arch::is_aarch64_feature_detected as has;
    #[cfg(target_arch = "aarch64")]
    return has!("aes") && has!("pmull") && has!("sha2");
}

impl Tls {
    /// Reads PEM files with the names that QEMU and nbdkit use. Parks.
    ///
    /// | File | Holds |
    /// | --- | --- |
    /// | `server-cert.pem` | the server's certificate, and any intermediate ones |
    /// | `server-key.pem` | its key, without a password |
    /// | `ca-cert.pem` | the authority that signs clients' certificates, unless they need none |
    /// | `ca-crl.pem` | the certificates that it has revoked, if there are any |
    ///
    /// # Errors
    /// If a file cannot be used, or the key is not the certificate's.
    #[track_caller]
    pub fn from_folder(folder: impl AsRef<Path>) -> io::Result<Self> {
        let folder = folder.as_ref();
        if !has_cipher_instructions() {
            let message = "TLS needs a CPU with AES instructions, and on x86-64 with AVX2 and ADX";
            return Err(io::Error::new(io::ErrorKind::Unsupported, message));
        }
        off_reactor(|| Self::read(folder))
    }

    fn read(folder: &Path) -> io::Result<Self> {
        let unfit = |name: &str, cause: &dyn fmt::Display| {
            invalid(format!(
                "could not use {}: {cause}",
                folder.join(name).display()
            ))
        };
        let provider = Arc::new(rustls_graviola::default_provider());
        let chain = read_pem::<CertificateDer<'_>>(&folder.join("server-cert.pem"), "certificate")?;
        let key = read_pem::<PrivateKeyDer<'_>>(
            &folder.join("server-key.pem"),
            "key without a password",
        )?;
        check_dates_and_purpose(&chain[0], &provider)
            .map_err(|cause| unfit("server-cert.pem", &cause))?;
        let identity =
            CertifiedKey::from_der(chain, key[0].clone_key(), &provider).map_err(|error| {
                let cause = match error {
                    rustls::Error::InconsistentKeys(_) => {
                        "it is not the key of the first certificate in server-cert.pem".to_owned()
                    }
                    _ => format!(
                        "it must be RSA of 2,048 to 8,192 bits, P-256, P-384 or Ed25519 ({error})"
                    ),
                };
                unfit("server-key.pem", &cause)
            })?;
        let mut roots = RootCertStore::empty();
        for root in read_optional_pem(&folder.join("ca-cert.pem"), "certificate")? {
            roots
                .add(root)
                .map_err(|error| unfit("ca-cert.pem", &error))?;
        }
        let revoked: Vec<CertificateRevocationListDer<'_>> =
            read_optional_pem(&folder.join("ca-crl.pem"), "revocation list")?;
        let verifier = (!roots.is_empty()).then(|| {
            let builder = WebPkiClientVerifier::builder_with_provider(Arc::new(roots), provider);
            builder
                .with_crls(revoked)
                .build()
                .map_err(|error| match error {
                    VerifierBuilderError::InvalidCrl(fault) => {
                        unfit("ca-crl.pem", &explain(&fault.into()))
                    }
                    _ => unfit("ca-cert.pem", &error),
                })
        });
        Ok(Self {
            folder: folder.to_owned(),
            identity: Arc::new(identity),
            verifier: verifier.transpose()?,
        })
    }

    pub(super) fn config(self, checks_clients: bool) -> io::Result<Arc<ServerConfig>> {
        let builder =
            ServerConfig::builder_with_provider(Arc::new(rustls_graviola::default_provider()));
        let builder = builder
            .with_safe_default_protocol_versions()
            .map_err(io::Error::other)?;
        let builder = match (checks_clients, self.verifier) {
            (false, _) => builder.with_no_client_auth(),
            (true, Some(verifier)) => builder.with_client_cert_verifier(verifier),
            (true, None) => {
                return Err(invalid(format!(
                    "{} has no ca-cert.pem to check clients with; add it, or allow unauthenticated clients",
                    self.folder.display()
                )));
            }
        };
        let mut config =
            builder.with_cert_resolver(Arc::new(SingleCertAndKey::from(self.identity)));
        // A resumed session would skip the check of a certificate that has expired since.
        config.session_storage = Arc::new(rustls::server::NoServerSessionStorage {});
        config.send_tls13_tickets = 0;
        Ok(Arc::new(config))
    }
}

impl fmt::Debug for Tls {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Tls").field(&self.folder).finish()
    }
}
