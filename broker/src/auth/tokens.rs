//! JSON Web Tokens, whose subject is the role.

use aws_lc_rs::signature::{self, EcdsaKeyPair, KeyPair as _};
use geminga_wire::clock::Millis;
use jsonwebtoken::Algorithm::{ES256, ES384, EdDSA, HS256, HS384, HS512, PS256, PS384, PS512, RS256, RS384, RS512};
use jsonwebtoken::errors::ErrorKind;
use jsonwebtoken::{Algorithm, DecodingKey, EncodingKey, Header, Validation};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use x509_parser::oid_registry::{OID_KEY_TYPE_EC_PUBLIC_KEY, OID_PKCS1_RSAENCRYPTION, OID_SIG_ED25519};
use x509_parser::pem::Pem;
use x509_parser::prelude::{FromDer, SubjectPublicKeyInfo};

use super::{KeyError, KeySource};

const SECRET_BYTES: usize = 32;
/// An issuer's clock may be this far ahead of ours. Expiry has no such allowance.
const CLOCK_SKEW_SECONDS: u64 = 60;
const OTHER_KEY: &str = "the token was not signed with this cluster's key";

#[derive(Serialize, Deserialize)]
struct Claims<Seconds> {
    sub: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    exp: Option<Seconds>,
}

/// A key that checks tokens. The key decides which algorithms count, and a token's header only picks among them.
pub(super) struct Checker {
    key: DecodingKey,
    rules: Validation,
}

/// The role, and when the token expires.
pub(super) type TokenIdentity = (String, Option<Millis>);

/// The content of each block of a PEM file, or else the bytes as they are.
fn read_ders(source: &KeySource) -> Result<Vec<Vec<u8>>, KeyError> {
    let bytes = source.read()?;
    if x509_parser::pem::parse_x509_pem(&bytes).is_err() {
        return Ok(vec![bytes]);
    }
    let damaged = |_| KeyError::new(source, "one of its PEM blocks is damaged");
    Pem::iter_from_buffer(&bytes).map(|block| block.map(|block| block.contents).map_err(damaged)).collect()
}

fn read_secret(source: &KeySource) -> Result<Vec<u8>, KeyError> {
    let secret = source.read()?;
    if secret.len() < SECRET_BYTES {
        let reason =
            format!("a secret key takes {SECRET_BYTES} bytes or more; `geminga tokens create-secret-key` makes one");
        return Err(KeyError::new(source, reason));
    }
    // Anyone who knows a public key could sign with it.
    if secret.trim_ascii().starts_with(b"-----BEGIN") || SubjectPublicKeyInfo::from_der(&secret).is_ok() {
        return Err(KeyError::new(source, "it is half of a key pair, not a secret key"));
    }
    Ok(secret)
}

impl Checker {
    pub(super) fn with_secret(source: &KeySource, audience: Option<&str>) -> Result<Self, KeyError> {
        let key = DecodingKey::from_secret(&read_secret(source)?).map_err(|error| KeyError::new(source, error))?;
        Ok(Self::new(key, &[HS256, HS384, HS512], audience))
    }

    /// One for each key in the source.
    pub(super) fn with_public_keys(source: &KeySource, audience: Option<&str>) -> Result<Vec<Self>, KeyError> {
        let ders = read_ders(source)?;
        let unknown = |number| {
            let which = if ders.len() == 1 { "it".into() } else { format!("its block {number}") };
            KeyError::new(source, format!("{which} is no RSA, P-256, P-384 or Ed25519 public key, in DER or PEM"))
        };
        let checker = |(number, der): (usize, &Vec<u8>)| Self::with_der(der, audience).ok_or_else(|| unknown(number));
        (1..).zip(&ders).map(checker).collect()
    }

    fn with_der(der: &[u8], audience: Option<&str>) -> Option<Self> {
        let (_, public) = SubjectPublicKeyInfo::from_der(der).ok()?;
        let (kind, bits) = (&public.algorithm.algorithm, &public.subject_public_key.data);
        let (key, algorithms): (_, &[_]) = match bits.len() {
            _ if *kind == OID_PKCS1_RSAENCRYPTION => {
                (DecodingKey::from_rsa_der(bits), &[RS256, RS384, RS512, PS256, PS384, PS512])
            }
            65 if *kind == OID_KEY_TYPE_EC_PUBLIC_KEY => (DecodingKey::from_ec_der(bits), &[ES256]),
            97 if *kind == OID_KEY_TYPE_EC_PUBLIC_KEY => (DecodingKey::from_ec_der(bits), &[ES384]),
            _ if *kind == OID_SIG_ED25519 => (DecodingKey::from_ed_der(bits), &[EdDSA]),
            _ => return None,
        };
        Some(Self::new(key, algorithms, audience))
    }

    pub(super) fn new(key: DecodingKey, algorithms: &[Algorithm], audience: Option<&str>) -> Self {
        let mut rules = Validation::new(algorithms[0]);
        rules.algorithms = algorithms.into();
        rules.validate_exp = false;
        rules.validate_nbf = true;
        rules.leeway = CLOCK_SKEW_SECONDS;
        // With no audience of our own, every token that names one is for somebody else.
        rules.validate_aud = true;
        rules.aud = audience.map(|name| [name.to_owned()].into());
        rules.set_required_spec_claims(audience.map(|_| "aud").as_slice());
        Self { key, rules }
    }

    /// The verdict of the one whose key has signed the token. Expiry is left to the caller.
    pub(super) fn check_with_any(checkers: &[Self], token: &[u8]) -> Result<TokenIdentity, &'static str> {
        let verdicts = checkers.iter().filter_map(|checker| checker.check(token));
        let mut refusal = "the token's algorithm does not go with this cluster's key";
        for verdict in verdicts {
            match verdict {
                Err(OTHER_KEY) => refusal = OTHER_KEY,
                verdict => return verdict,
            }
        }
        Err(refusal)
    }

    /// Expiry is left to the caller.
    pub(super) fn claims<T: DeserializeOwned>(&self, token: &[u8]) -> jsonwebtoken::errors::Result<T> {
        jsonwebtoken::decode(token, &self.key, &self.rules).map(|read| read.claims)
    }

    /// `None` for a token of another kind of key.
    fn check(&self, token: &[u8]) -> Option<Result<TokenIdentity, &'static str>> {
        let error = match self.claims::<Claims<f64>>(token) {
            Ok(claims) => return Some(Ok((claims.sub, claims.exp.map(|exp| (exp * 1000.0) as Millis)))),
            Err(error) => error,
        };
        Some(Err(match error.kind() {
            ErrorKind::InvalidAlgorithm => return None,
            ErrorKind::InvalidSignature => OTHER_KEY,
            ErrorKind::ImmatureSignature => "the token is not valid yet",
            ErrorKind::InvalidAudience if self.rules.aud.is_none() => {
                "the token is for another audience: it names one, and this cluster has no --token-audience"
            }
            ErrorKind::InvalidAudience | ErrorKind::MissingRequiredClaim(_) => "the token is for another audience",
            _ => "the token is no signed JWT with a subject",
        }))
    }
}

/// A key that makes tokens.
pub struct Signer {
    key: EncodingKey,
    algorithm: Algorithm,
}

impl Signer {
    pub fn with_secret(source: &KeySource) -> Result<Self, KeyError> {
        let key = EncodingKey::from_secret(&read_secret(source)?).map_err(|error| KeyError::new(source, error))?;
        Ok(Self { key, algorithm: HS256 })
    }

    pub fn with_private_key(source: &KeySource) -> Result<Self, KeyError> {
        let several = |_| KeyError::new(source, "it holds several PEM blocks; give a file with the one key that signs");
        let [der] = <[_; 1]>::try_from(read_ders(source)?).map_err(several)?;
        let is_on = |curve| EcdsaKeyPair::from_pkcs8(curve, &der).is_ok();
        let (key, algorithm) = if is_on(&signature::ECDSA_P256_SHA256_FIXED_SIGNING) {
            (Some(EncodingKey::from_ec_der(&der)), ES256)
        } else if is_on(&signature::ECDSA_P384_SHA384_FIXED_SIGNING) {
            (Some(EncodingKey::from_ec_der(&der)), ES384)
        } else if signature::Ed25519KeyPair::from_pkcs8(&der).is_ok() {
            (Some(EncodingKey::from_ed_der(&der)), EdDSA)
        } else {
            (EncodingKey::from_rsa_pem(pem_of("PRIVATE KEY", &der).as_bytes()).ok(), RS256)
        };
        let unknown = || KeyError::new(source, "it is no RSA, P-256, P-384 or Ed25519 private key in PKCS #8");
        Ok(Self { key: key.ok_or_else(unknown)?, algorithm })
    }

    pub fn sign(&self, role: &str, expires_at: Option<Millis>) -> Result<String, KeyError> {
        let claims = Claims { sub: role.into(), exp: expires_at.map(|at| at.div_ceil(1000)) };
        jsonwebtoken::encode(&Header::new(self.algorithm), &claims, &self.key).map_err(cannot("sign the token"))
    }
}

fn cannot<E: std::fmt::Display>(what: &str) -> impl Fn(E) -> KeyError {
    move |error| KeyError::new(format_args!("cannot {what}"), error)
}

fn pem_of(label: &str, der: &[u8]) -> String {
    pem::encode_config(&pem::Pem::new(label, der), pem::EncodeConfig::new().set_line_ending(pem::LineEnding::LF))
}

pub fn new_secret() -> Result<[u8; SECRET_BYTES], KeyError> {
    let mut secret = [0; SECRET_BYTES];
    aws_lc_rs::rand::fill(&mut secret).map(|()| secret).map_err(cannot("make a key"))
}

/// A private key and its public key, for ES256, in DER as Pulsar reads them.
pub fn new_key_pair() -> Result<[Vec<u8>; 2], KeyError> {
    use aws_lc_rs::encoding::AsDer;
    let pair = EcdsaKeyPair::generate(&signature::ECDSA_P256_SHA256_FIXED_SIGNING).map_err(cannot("make a key"))?;
    let private = pair.to_pkcs8v1().map_err(cannot("make a key"))?;
    let public = pair.public_key().as_der().map_err(cannot("make a key"))?;
    Ok([private.as_ref().into(), public.as_ref().to_vec()])
}

#[cfg(test)]
mod tests {
    use aws_lc_rs::encoding::AsDer;
    use base64::Engine;
    use base64::prelude::{BASE64_STANDARD, BASE64_URL_SAFE_NO_PAD};
    use serde_json::{Value, json};

    use super::*;

    fn inline(key: &[u8]) -> KeySource {
        format!("data:application/octet-stream;base64,{}", BASE64_STANDARD.encode(key)).parse().unwrap()
    }

    fn signed(secret: &[u8], claims: Value) -> Vec<u8> {
        jsonwebtoken::encode(&Header::new(HS256), &claims, &EncodingKey::from_secret(secret).unwrap()).unwrap().into()
    }

    #[test]
    fn key_pairs_of_each_kind_work_in_der_and_pem() {
        let rsa = signature::RsaKeyPair::generate(aws_lc_rs::rsa::KeySize::Rsa2048).unwrap();
        let p384 = EcdsaKeyPair::generate(&signature::ECDSA_P384_SHA384_FIXED_SIGNING).unwrap();
        let ed = signature::Ed25519KeyPair::generate().unwrap();
        let pairs = [
            new_key_pair().unwrap(),
            [rsa.as_der().unwrap().as_ref().to_vec(), rsa.public_key().as_der().unwrap().as_ref().to_vec()],
            [p384.to_pkcs8v1().unwrap().as_ref().to_vec(), p384.public_key().as_der().unwrap().as_ref().to_vec()],
            [ed.to_pkcs8v1().unwrap().as_ref().to_vec(), ed.public_key().as_der().unwrap().as_ref().to_vec()],
        ];
        for der in pairs {
            let pem = [pem_of("PRIVATE KEY", &der[0]).into_bytes(), pem_of("PUBLIC KEY", &der[1]).into_bytes()];
            for [private, public] in [der, pem] {
                let token = Signer::with_private_key(&inline(&private)).unwrap().sign("a", Some(5000)).unwrap();
                let checker = Checker::with_public_keys(&inline(&public), None).unwrap().remove(0);
                assert_eq!(checker.check(token.as_bytes()), Some(Ok(("a".into(), Some(5000)))));
                // A public key is no secret, for us or for whoever signs with it.
                assert_eq!(checker.check(&signed(&public, json!({"sub": "a"}))), None);
                assert!(Checker::with_secret(&inline(&public), None).is_err());
            }
        }
    }

    #[test]
    fn every_key_of_a_pem_file_checks_tokens_and_none_is_passed_over() {
        let pairs = [(); 3].map(|()| new_key_pair().unwrap());
        let [first, second, _] = pairs.each_ref().map(|[_, public]| pem_of("PUBLIC KEY", public));
        let load = |text: String| Checker::with_public_keys(&inline(text.as_bytes()), None);
        let checkers = load(format!("# old\n{first}\n# new\n{second}\n")).unwrap();
        let verdicts = pairs.each_ref().map(|[private, _]| {
            let token = Signer::with_private_key(&inline(private)).unwrap().sign("a", None).unwrap();
            Checker::check_with_any(&checkers, token.as_bytes()).map(drop)
        });
        assert_eq!(verdicts, [Ok(()), Ok(()), Err(OTHER_KEY)]);

        let private = pem_of("PRIVATE KEY", &pairs[0][0]);
        assert!(load(format!("{first}{private}")).err().unwrap().to_string().contains("its block 2"));
        assert!(load(format!("{first}{}", &second[..60])).err().unwrap().to_string().contains("damaged"));
        assert!(Signer::with_private_key(&inline(private.repeat(2).as_bytes())).is_err());
    }

    #[test]
    fn only_a_signed_token_with_fit_claims_counts() {
        let secret = new_secret().unwrap();
        let checker = Checker::with_secret(&inline(&secret), None).unwrap();
        let counts = |checker: &Checker, token: &[u8]| matches!(checker.check(token), Some(Ok(_)));
        assert!(counts(&checker, &signed(&secret, json!({"sub": "a"}))));
        for audience in [json!("other"), json!(["other", "more"]), json!(7)] {
            assert!(!counts(&checker, &signed(&secret, json!({"sub": "a", "aud": audience}))), "{audience}");
        }
        assert!(!counts(&checker, &signed(&new_secret().unwrap(), json!({"sub": "a"}))));
        for claims in
            [json!({}), json!({"sub": 1}), json!({"sub": "a", "exp": "x"}), json!({"sub": "a", "nbf": 1u64 << 40})]
        {
            assert!(!counts(&checker, &signed(&secret, claims.clone())), "{claims}");
        }
        for algorithm in ["none", "None", "HS256"] {
            let parts = [json!({"alg": algorithm}), json!({"sub": "a"})];
            let [header, claims] = parts.map(|part| BASE64_URL_SAFE_NO_PAD.encode(part.to_string()));
            assert!(!counts(&checker, format!("{header}.{claims}.").as_bytes()), "{algorithm}");
        }
        let strict = Checker::with_secret(&inline(&secret), Some("us")).unwrap();
        assert!(counts(&strict, &signed(&secret, json!({"sub": "a", "aud": ["them", "us"]}))));
        assert!(!counts(&strict, &signed(&secret, json!({"sub": "a", "aud": "them"}))));
        assert!(!counts(&strict, &signed(&secret, json!({"sub": "a"}))));
        assert!(Checker::with_secret(&inline(&secret[1..]), None).is_err());
    }
}
