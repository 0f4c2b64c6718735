//! Reads a row's time from the column, or the columns, that the time field names.

use std::ops::Range;

use hourglass_model::{Timestamp, excerpt};

use super::TableError;
use super::shape::unhashed;
use crate::dates::{Joiner, TimeReader, TimeSource, check_neighbours, find_fields};
use crate::error::Cause;

pub(super) struct TimeColumns {
    field: String,
    names: Vec<String>,
    columns: Result<Columns, TableError>,
    has_offset: bool,
    /// Whether a row has shown that the columns hold the whole time, or the user has said so with a last comma.
    is_whole: bool,
    joined: String,
}

enum Columns {
    One(usize),
    Several(Vec<usize>, Joiner),
}

impl Columns {
    fn positions(&self) -> &[usize] {
        match self {
            Columns::One(at) => std::slice::from_ref(at),
            Columns::Several(positions, _) => positions,
        }
    }
}

impl TimeColumns {
    pub(super) fn new(field: &str, names: Vec<String>, has_offset: bool) -> Self {
        let position = |wanted: &str| names.iter().position(|name| name == wanted);
        let find = |wanted: &str| position(wanted).or_else(|| position(unhashed(wanted)));
        let columns = match find(field).ok_or_else(|| find_fields(field, find)) {
            Ok(at) => Ok(Columns::One(at)),
            Err(Ok(found)) => {
                let joiner = Joiner::new(found.iter().map(|(name, _)| *name));
                Ok(Columns::Several(found.into_iter().map(|(_, at)| at).collect(), joiner))
            }
            Err(Err(missing)) => Err(no_column(missing, &names)),
        };
        Self {
            field: excerpt(field),
            names,
            columns,
            has_offset,
            is_whole: field.ends_with(','),
            joined: String::new(),
        }
    }

    pub(super) fn names(&self) -> impl Iterator<Item = &String> {
        self.columns.iter().flat_map(Columns::positions).map(|at| &self.names[*at])
    }

    /// `places` says where each column's value is in `json`. A single column is respelled there, unless it is standard.
    pub(super) fn read(
        &mut self,
        json: &mut Vec<u8>,
        places: &[Range<usize>],
        line: u64,
        times: &mut TimeReader,
    ) -> Result<Timestamp, Cause> {
        let value = |at: usize| str::from_utf8(&json[places[at].clone()]).unwrap_or_default().trim_matches('"');
        let bad_time = |error| Cause::BadTime(self.field.clone(), error);
        let columns = self.columns.as_ref().map_err(Clone::clone)?;
        if !self.is_whole {
            let fields = Vec::from_iter(self.names.iter().enumerate().map(|(at, name)| (&**name, value(at))));
            check_neighbours(&fields, columns.positions(), self.has_offset).map_err(bad_time)?;
        }
        match columns {
            &Columns::One(at) => {
                let time = times.read(value(at), TimeSource::Cell, line).map_err(bad_time)?;
                self.is_whole = true;
                if !time.is_standard {
                    json.splice(places[at].clone(), time.to_json().into_bytes());
                }
                Ok(time.at)
            }
            Columns::Several(columns, joiner) => {
                joiner
                    .join(&Vec::from_iter(columns.iter().map(|at| value(*at))), &mut self.joined)
                    .map_err(bad_time)?;
                let time = times.read(&self.joined, TimeSource::Cell, line).map_err(bad_time)?;
                self.is_whole = true;
                Ok(time.at)
            }
        }
    }
}

fn no_column(wanted: &str, names: &[String]) -> TableError {
    let near = names.iter().find(|name| name.to_lowercase().starts_with(&wanted.to_lowercase()));
    let fix = match near {
        Some(near) => format!("did you mean `{}`?", excerpt(near)),
        None => format!("the columns are `{}`", excerpt(&names.join("`, `"))),
    };
    TableError::NoTime { field: excerpt(wanted), fix }
}
