//! `allhands certs`: writes a private CA, and certificates for a group or for a hub and its parties.

use std::fs::OpenOptions;
use std::io::{Read, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use rcgen::{
    BasicConstraints, CertificateParams, CertifiedIssuer, DistinguishedName, DnType,
    ExtendedKeyUsagePurpose, IsCa, Issuer, KeyPair, KeyUsagePurpose, PublicKeyData, SanType,
    SubjectPublicKeyInfo,
};
use tokio_rustls::rustls::pki_types::ServerName;
use x509_parser::prelude::{FromDer, X509CertificationRequest, parse_x509_pem};

use crate::cli::Outcome;
use crate::federated::RANK_URI_PREFIX;
use crate::runtime::stdio::unless_reader_left;

const CA_CERTIFICATE: &str = "ca.pem";
const CA_KEY: &str = "ca-key.pem";
const DAY: Duration = Duration::from_secs(24 * 3600);
/// The CA outlasts its first certificates, so that parties can be signed later.
const CA_DAYS: u32 = 3650;
const MAX_FILE_BYTES: u64 = 1 << 20;

/// It lists the files that it wrote. Whoever has ca-key.pem can pose as any party, so the hub's
/// operator must not run this.
#[derive(clap::Args)]
pub struct Args {
    /// A name or IP address by which parties will dial the hub, or with --group a member; repeat it or list them with commas
    #[arg(long = "host", value_name = "NAME", value_delimiter = ',', value_parser = host)]
    #[arg(required_unless_present_any = ["sign", "group"])]
    hosts: Vec<String>,

    /// Write one certificate for all the ranks of a group and its coordinator, in place of a hub's
    #[arg(long, conflicts_with_all = ["world_size", "sign"])]
    group: bool,

    /// Also write keys and certificates for ranks 0 to N-1
    #[arg(short = 'n', long = "ranks", value_name = "N", value_parser = crate::cli::world_size())]
    world_size: Option<usize>,

    /// Sign this certificate request (PEM) with the CA in the folder, so that the key stays with
    /// its party
    #[arg(long, value_name = "FILE", requires = "rank", conflicts_with_all = ["hosts", "world_size"])]
    sign: Option<PathBuf>,

    /// The rank that the signed certificate is for
    #[arg(long, requires = "sign", conflicts_with = "hosts")]
    rank: Option<u16>,

    /// The folder for the files; none is ever overwritten
    #[arg(long, value_name = "DIR", default_value = "certs")]
    out: PathBuf,

    /// How long the certificates are valid
    #[arg(long, default_value_t = 365, value_parser = clap::value_parser!(u32).range(1..=CA_DAYS as i64))]
    days: u32,
}

fn host(name: &str) -> Result<String, &'static str> {
    let name = name.trim().trim_matches(['[', ']']);
    match ServerName::try_from(name) {
        Ok(_) => Ok(name.to_owned()),
        Err(_) => Err("expected a host name or an IP address, with no port"),
    }
}

/// A file to write.
struct Pem {
    name: String,
    text: String,
    is_secret: bool,
}

impl Pem {
    fn public(name: impl Into<String>, text: String) -> Self {
        Self { name: name.into(), text, is_secret: false }
    }

    fn key(name: impl Into<String>, key: &KeyPair) -> Self {
        Self { name: name.into(), text: key.serialize_pem(), is_secret: true }
    }
}

pub fn run(args: Args) -> Outcome {
    let files = match (&args.sign, args.rank) {
        (Some(request), Some(rank)) => vec![sign(request, rank.into(), &args)?],
        _ => create(&args)?,
    };
    save(&args.out, &files)?;
    Ok(0)
}

fn create(args: &Args) -> Outcome<Vec<Pem>> {
    let ca_key = KeyPair::generate()?;
    // Each CA has a name of its own, so that a log can tell another CA's certificate from a forged
    // certificate.
    let mut params = params(&format!("allhands CA {:08x}", getrandom::u32()?), CA_DAYS);
    params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
    params.key_usages = vec![KeyUsagePurpose::KeyCertSign, KeyUsagePurpose::CrlSign];
    let ca = CertifiedIssuer::self_signed(params, ca_key)?;
    let mut files = vec![Pem::public(CA_CERTIFICATE, ca.pem()), Pem::key(CA_KEY, ca.key())];

    let (file, name, purpose) = match args.group {
        true => ("member", "allhands group", ExtendedKeyUsagePurpose::ClientAuth),
        false => ("server", "allhands hub", ExtendedKeyUsagePurpose::ServerAuth),
    };
    let mut params = leaf(name, purpose, args.days);
    params.subject_alt_names = CertificateParams::new(args.hosts.clone())?.subject_alt_names;
    let key = KeyPair::generate()?;
    files.push(Pem::public(format!("{file}.pem"), params.signed_by(&key, &ca)?.pem()));
    files.push(Pem::key(format!("{file}-key.pem"), &key));

    // `--group` conflicts with `-n`, so only a hub has parties.
    for rank in 0..args.world_size.unwrap_or(0) {
        let key = KeyPair::generate()?;
        files.push(party(&format!("party {rank}"), rank, &key, &ca, args.days)?);
        files.push(Pem::key(format!("party-{rank}-key.pem"), &key));
    }
    Ok(files)
}

/// Signs a party's request. It takes only the key and the name from the request, so the party
/// cannot ask for another rank, or ask to be a CA or the hub.
fn sign(path: &Path, rank: usize, args: &Args) -> Outcome<Pem> {
    let not_a_request = || format!("{} is not a PEM certificate request", path.display());
    let (_, pem) = parse_x509_pem(read(path)?.as_bytes()).map_err(|_| not_a_request())?;
    let (_, request) =
        X509CertificationRequest::from_der(&pem.contents).map_err(|_| not_a_request())?;
    request.verify_signature().map_err(|error| {
        format!(
            "the signature of {} is wrong, or its key is not RSA of 2048 bits or more, P-256, P-384 \
             or Ed25519: {error}",
            path.display()
        )
    })?;
    let info = &request.certification_request_info;
    let key = SubjectPublicKeyInfo::from_der(info.subject_pki.raw)?;
    let name = info.subject.iter_common_name().find_map(|name| name.as_str().ok());
    let name = name.map_or_else(|| format!("party {rank}"), str::to_owned);
    party(&name, rank, &key, &load_ca(&args.out)?, args.days)
}

fn load_ca(folder: &Path) -> Outcome<Issuer<'static, KeyPair>> {
    let (certificate, key) = (read(&folder.join(CA_CERTIFICATE))?, read(&folder.join(CA_KEY))?);
    let unusable = |why: &dyn std::fmt::Display| {
        format!("{CA_CERTIFICATE} and {CA_KEY} in {} are no CA: {why}", folder.display())
    };
    let key = KeyPair::from_pem(&key).map_err(|e| unusable(&e))?;
    let (_, pem) = parse_x509_pem(certificate.as_bytes()).map_err(|e| unusable(&e))?;
    if pem.parse_x509().map_err(|e| unusable(&e))?.public_key().raw != key.subject_public_key_info()
    {
        return Err(unusable(&"the key is not the certificate's").into());
    }
    Ok(Issuer::from_ca_cert_pem(&certificate, key).map_err(|e| unusable(&e))?)
}

fn party(
    name: &str,
    rank: usize,
    key: &impl PublicKeyData,
    ca: &Issuer<'_, KeyPair>,
    days: u32,
) -> Outcome<Pem> {
    let mut params = leaf(name, ExtendedKeyUsagePurpose::ClientAuth, days);
    params.subject_alt_names = vec![SanType::URI(format!("{RANK_URI_PREFIX}{rank}").try_into()?)];
    Ok(Pem::public(format!("party-{rank}.pem"), params.signed_by(key, ca)?.pem()))
}

/// A certificate with one purpose, so that a party cannot pose as the hub.
fn leaf(name: &str, purpose: ExtendedKeyUsagePurpose, days: u32) -> CertificateParams {
    let mut params = params(name, days);
    params.is_ca = IsCa::ExplicitNoCa;
    params.key_usages = vec![KeyUsagePurpose::DigitalSignature];
    params.extended_key_usages = vec![purpose];
    params.use_authority_key_identifier_extension = true;
    params
}

fn params(name: &str, days: u32) -> CertificateParams {
    let mut params = CertificateParams::default();
    params.distinguished_name = DistinguishedName::new();
    params.distinguished_name.push(DnType::CommonName, name);
    // A party's clock may be behind ours.
    params.not_before = (SystemTime::now() - DAY).into();
    params.not_after = (SystemTime::now() + days * DAY).into();
    params
}

fn read(path: &Path) -> Outcome<String> {
    let mut text = String::new();
    std::fs::File::open(path)
        .and_then(|file| file.take(MAX_FILE_BYTES).read_to_string(&mut text))
        .map_err(|error| format!("cannot read {}: {error}", path.display()))?;
    Ok(text.trim_start_matches('\u{feff}').to_owned())
}

/// Writes all the files and lists them. If any of the files exists already, it writes none.
fn save(folder: &Path, files: &[Pem]) -> Outcome<()> {
    let paths = files.iter().map(|file| folder.join(&file.name));
    if let Some(taken) = paths.clone().find(|path| path.symlink_metadata().is_ok()) {
        let taken = taken.display();
        return Err(format!("{taken} exists; move it away or choose another --out").into());
    }
    std::fs::create_dir_all(folder)
        .map_err(|error| format!("cannot create {}: {error}", folder.display()))?;
    for (file, path) in files.iter().zip(paths.clone()) {
        let mode = if file.is_secret { 0o600 } else { 0o644 };
        let opened = OpenOptions::new().write(true).create_new(true).mode(mode).open(&path);
        opened
            .and_then(|mut opened| opened.write_all(file.text.as_bytes()))
            .map_err(|error| format!("cannot write {}: {error}", path.display()))?;
    }
    let mut stdout = crate::cli::stdout();
    let listed = paths.into_iter().try_for_each(|path| writeln!(stdout, "{}", path.display()));
    Ok(unless_reader_left(listed)?)
}
