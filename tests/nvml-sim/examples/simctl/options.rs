//! `key=value` arguments.

use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use crate::usage::Result;

pub struct Options(Map<String, Value>);

impl Options {
    /// A value is JSON, a hexadecimal number or plain text. A key may have `-` for `_`.
    pub fn parse(arguments: &[&str]) -> Result<Self> {
        let pair = |argument: &&str| {
            let (key, text) = argument.split_once('=').ok_or(format!("{argument:?} is not KEY=VALUE"))?;
            let hex = text.strip_prefix("0x").and_then(|digits| u64::from_str_radix(digits, 16).ok());
            let value = hex.map(Value::from).or_else(|| serde_json::from_str(text).ok());
            Ok((key.replace('-', "_"), value.unwrap_or_else(|| text.into())))
        };
        arguments.iter().map(pair).collect::<Result<_>>().map(Self)
    }

    pub fn take<T: DeserializeOwned>(&mut self, key: &str) -> Result<Option<T>> {
        let value = self.0.remove(key).map(serde_json::from_value).transpose();
        Ok(value.map_err(|error| format!("{key}: {error}"))?)
    }

    /// Refuses any key that was not taken.
    pub fn finish(self) -> Result<()> {
        self.0.keys().next().map_or(Ok(()), |key| Err(format!("unknown key {key}").into()))
    }

    /// Gives `base` with these fields replaced.
    pub fn over<T: Serialize + DeserializeOwned>(&self, base: &T) -> Result<T> {
        let mut fields: Map<String, Value> = serde_json::from_value(serde_json::to_value(base)?)?;
        fields.extend(self.0.clone());
        Ok(serde_json::from_value(fields.into())?)
    }
}
