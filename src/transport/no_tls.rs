//! Stands in for TLS in a build without it, so that asking for TLS can never yield plaintext.

use std::io;
use std::path::Path;

use super::Stream;
use crate::error::{Error, ErrorKind, Result};

#[derive(Clone)]
pub(crate) enum Tls {}

impl Tls {
    pub fn load(_: [&Path; 3], _: bool) -> Result<Self> {
        let text = "this program was built without the `tls` feature of allhands";
        Err(Error::new(ErrorKind::Unsupported, text))
    }

    pub async fn secure(&self, _: Box<dyn Stream>, _: Option<&str>) -> io::Result<Box<dyn Stream>> {
        match *self {}
    }
}

pub(crate) fn failure(_: &io::Error) -> Option<String> {
    None
}
