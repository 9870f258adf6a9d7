//! Reading a token file.

use std::io::Read;
use std::path::Path;

use reknit_protocol::{Security, Token};

use crate::{Error, Result};

const LONGEST_TOKEN: u64 = 1 << 16;

/// The settings of `--token-file`, `--tls` and `--insecure`.
pub fn read_security(token_file: Option<&Path>, tls: bool, insecure: bool) -> Result<Security> {
    let read = |path: &Path| {
        let (mut text, name) = (Vec::new(), path.display());
        let read = std::fs::File::open(path).and_then(|file| file.take(LONGEST_TOKEN + 1).read_to_end(&mut text));
        match read.map_err(|error| format!("cannot read the token file {name}: {error}"))? as u64 {
            ..=LONGEST_TOKEN => Token::new(&text).ok_or_else(|| format!("the token file {name} is empty")),
            _ => Err(format!("the token file {name} is over the limit of {LONGEST_TOKEN} bytes")),
        }
    };
    let token = token_file.map(read).transpose().map_err(Error::Invalid)?;
    if tls && token.is_none() {
        return Err(Error::Invalid(
            "--tls needs --token-file, since the token is what tells the ends who they are".into(),
        ));
    }
    Ok(Security { token, tls, insecure })
}
