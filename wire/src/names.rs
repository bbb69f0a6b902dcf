use std::fmt;
use std::str::FromStr;
use std::sync::Arc;

const NAME_BYTES_MAX: usize = 255;
const SCHEME: &str = "persistent://";

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{name:?} is not a valid {kind} name; {accepted}")]
pub struct NameError {
    name: String,
    kind: &'static str,
    accepted: &'static str,
}

fn refuse(name: &str, kind: &'static str, accepted: &'static str) -> NameError {
    NameError { name: name.chars().take(300).collect(), kind, accepted }
}

fn is_plain(part: &str) -> bool {
    is_printable(part) && part.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_=:.".contains(&byte))
}

/// `.` and `..` cannot be addressed in a URL.
fn is_printable(part: &str) -> bool {
    !matches!(part.trim(), "" | "." | "..") && part.len() <= NAME_BYTES_MAX && !part.chars().any(char::is_control)
}

pub fn check_tenant_name(name: &str) -> Result<(), NameError> {
    is_plain(name).then_some(()).ok_or_else(|| refuse(name, "tenant", "use 1 to 255 letters, digits and - _ = : ."))
}

pub fn check_subscription_name(name: &str) -> Result<(), NameError> {
    is_printable(name).then_some(()).ok_or_else(|| refuse(name, "subscription", "use 1 to 255 bytes of printable text"))
}

/// `tenant/namespace`.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct NamespaceName(Arc<str>);

impl NamespaceName {
    pub fn as_str(&self) -> &str {
        &self.0
    }

    pub fn tenant(&self) -> &str {
        self.0.split_once('/').map_or("", |(tenant, _)| tenant)
    }

    pub fn public_default() -> Self {
        Self("public/default".into())
    }
}

impl FromStr for NamespaceName {
    type Err = NameError;

    fn from_str(name: &str) -> Result<Self, NameError> {
        match name.split_once('/') {
            Some((tenant, local)) if is_plain(tenant) && is_plain(local) => Ok(Self(name.into())),
            _ => Err(refuse(name, "namespace", "write TENANT/NAMESPACE, each of letters, digits and - _ = : .")),
        }
    }
}

impl fmt::Display for NamespaceName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

/// `persistent://tenant/namespace/topic`. A bare name lies in `public/default`.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct TopicName {
    full: Arc<str>,
    namespace: NamespaceName,
}

impl TopicName {
    pub fn as_str(&self) -> &str {
        &self.full
    }

    pub fn namespace(&self) -> &NamespaceName {
        &self.namespace
    }

    /// `tenant/namespace/topic`.
    pub fn path(&self) -> &str {
        &self.full[SCHEME.len()..]
    }

    pub fn local(&self) -> &str {
        &self.path()[self.namespace.as_str().len() + 1..]
    }
}

impl FromStr for TopicName {
    type Err = NameError;

    fn from_str(name: &str) -> Result<Self, NameError> {
        if name.starts_with("non-persistent://") {
            return Err(refuse(name, "topic", "only persistent:// topics are supported"));
        }
        let invalid = || {
            let accepted = "write TOPIC, TENANT/NAMESPACE/TOPIC or persistent://TENANT/NAMESPACE/TOPIC, \
                            with up to 255 bytes of printable text for TOPIC";
            refuse(name, "topic", accepted)
        };
        let (namespace, local) = match name.strip_prefix(SCHEME).unwrap_or(name).rsplit_once('/') {
            Some((namespace, local)) => (namespace.parse().map_err(|_| invalid())?, local),
            None => (NamespaceName::public_default(), name),
        };
        if !is_printable(local) || local.contains('/') {
            return Err(invalid());
        }
        Ok(Self { full: format!("{SCHEME}{namespace}/{local}").into(), namespace })
    }
}

impl fmt::Display for TopicName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.full)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn short_topic_names_are_completed() {
        for name in ["orders", "public/default/orders", "persistent://public/default/orders"] {
            let topic: TopicName = name.parse().unwrap();
            assert_eq!(topic.as_str(), "persistent://public/default/orders");
            assert_eq!((topic.namespace().tenant(), topic.local()), ("public", "orders"));
        }
    }

    #[test]
    fn malformed_topic_names_are_refused() {
        let long = "x".repeat(256);
        for name in ["", "a/b", "a/b/c/d", "a//c", "persistent://x", "http://a/b/c", "a b/c/d", "a\nb", "..", &long] {
            assert!(name.parse::<TopicName>().is_err(), "{name:?}");
        }
    }
}
