//! Checks one item, and reads its time.

use std::borrow::Cow;
use std::cell::RefCell;
use std::ops::Range;

use crate::xml::{XmlError, XmlEvent, XmlReader};
use hourglass_model::json::pick_fields;
use hourglass_model::{Timestamp, excerpt, json_field, json_string};

use crate::dates::{Joiner, TimeReader, TimeSource, check_neighbours, find_fields, is_date_alone};
use crate::error::{Cause, ItemError, Place};
use crate::{DecodeError, DecodeOptions, json_syntax};

/// This many fields of an item are searched for a time of day that belongs to its date.
const MAX_NEIGHBOURS: usize = 64;

/// Checks that `text` is one JSON value within the limits. Returns it trimmed and on one line, with its time.
pub fn check_json<'a>(
    text: &'a str,
    options: &DecodeOptions,
) -> Result<(Cow<'a, str>, Option<Timestamp>), DecodeError> {
    let trimmed = text.trim_ascii();
    let payload = match memchr::memchr2(b'\n', b'\r', trimmed.as_bytes()) {
        Some(_) => Cow::Owned(trimmed.split(['\n', '\r']).map(str::trim_ascii_start).collect()),
        None => Cow::Borrowed(trimmed),
    };
    let time = size(payload.len(), options)
        .map_err(ItemError::from)
        .and_then(|()| json_item(text, options, &mut TimeReader::new(options), 1));
    Ok((payload, time.map_err(|error| error.within(text.as_bytes(), Place::START))?))
}

/// Checks that `text` is one XML document within the limits. Returns its element, with LF line ends, and its time.
pub fn check_xml<'a>(text: &'a str, options: &DecodeOptions) -> Result<(Cow<'a, str>, Option<Timestamp>), DecodeError> {
    let place = |error: ItemError| error.within(text.as_bytes(), Place::START);
    let (element, time) = xml_item(text, options, &mut TimeReader::new(options), 1).map_err(place)?;
    let mut payload = Cow::Borrowed(&text[element]);
    if payload.contains('\r') {
        payload = Cow::Owned(payload.replace("\r\n", "\n").replace('\r', "\n"));
    }
    size(payload.len(), options).map_err(|cause| place(cause.into()))?;
    Ok((payload, time))
}

pub(crate) fn size(payload_bytes: usize, options: &DecodeOptions) -> Result<(), Cause> {
    if payload_bytes > options.max_item_bytes { Err(Cause::TooLarge(options.max_item_bytes)) } else { Ok(()) }
}

pub(crate) fn utf8(bytes: &[u8]) -> Result<&str, ItemError> {
    str::from_utf8(bytes).map_err(|error| Cause::Encoding("UTF-8").at_offset(error.valid_up_to()))
}

/// Checks all but the size of a text item. A C string's closing NUL is allowed. Any other NUL is refused, because
/// UTF-16 without a byte order mark would otherwise pass for UTF-8.
pub(crate) fn text_item(bytes: &[u8]) -> Result<(), ItemError> {
    match utf8(bytes)?.trim_end_matches('\0').find('\0') {
        Some(offset) => Err(Cause::Nul.at_offset(offset)),
        None => Ok(()),
    }
}

/// Checks all but the size of a JSON item, and returns its time.
pub(crate) fn json_item(
    text: &str,
    options: &DecodeOptions,
    times: &mut TimeReader,
    line: u64,
) -> Result<Option<Timestamp>, ItemError> {
    json_syntax::check(text.as_bytes(), options.max_depth)?;
    let Some(field) = &options.time_field else { return Ok(None) };
    let find = |name: &str| json_field(text, name).or_else(|| name.split('.').try_fold(text, json_field));
    let Some(value) = find(field) else {
        return read_joined(field, |name| find(name).map(|it| json_string(it).unwrap_or(it.into())), times, line)
            .map(Some);
    };
    let Some(value) = json_string(value) else {
        return read_time(field, value, TimeSource::JsonNumber, times, line).map(Some);
    };
    if !value.contains(':') && is_date_alone(&value) {
        check_json_neighbours(text, field)?;
    }
    read_time(field, &value, TimeSource::Text, times, line).map(Some)
}

/// Refuses a date whose object also holds a time of day.
fn check_json_neighbours(json: &str, field: &str) -> Result<(), ItemError> {
    let path = field.rsplit_once('.').filter(|_| json_field(json, field).is_none()).map(|(path, _)| path);
    let object = path.and_then(|path| path.split('.').try_fold(json, json_field)).unwrap_or(json);
    let names = RefCell::new(Vec::new());
    let slot_of = |key: &[u8]| {
        let key = String::from_utf8_lossy(key);
        let name = path.map_or_else(|| key.to_string(), |path| format!("{path}.{key}"));
        let mut names = names.borrow_mut();
        if !names.contains(&name) && names.len() < MAX_NEIGHBOURS {
            names.push(name.clone());
        }
        names.iter().position(|known| *known == name)
    };
    let mut values = [None; MAX_NEIGHBOURS];
    pick_fields(object, slot_of, &mut values);
    let names = names.into_inner();
    let values = values.into_iter().map(|value| value.unwrap_or_default().trim_matches('"'));
    check_among(&Vec::from_iter(names.iter().map(String::as_str).zip(values)), field)
}

fn check_among(fields: &[(&str, &str)], field: &str) -> Result<(), ItemError> {
    let Some(at) = fields.iter().position(|(name, _)| *name == field) else { return Ok(()) };
    check_neighbours(fields, &[at], false).map_err(|error| Cause::BadTime(excerpt(field), error).into())
}

/// Checks all but the size of an XML item, and returns where its element is, and its time.
pub(crate) fn xml_item(
    text: &str,
    options: &DecodeOptions,
    times: &mut TimeReader,
    line: u64,
) -> Result<(Range<usize>, Option<Timestamp>), ItemError> {
    let field = options.time_field.as_deref();
    let is_in_time = |name: &str| field.is_some_and(|field| field.split(',').any(|it| it.trim() == name));
    let XmlFields { element, named } = xml_fields(text, options, is_in_time)?;
    let find = |name: &str| named.iter().find(|(it, _)| *it == name).map(|(_, value)| value.as_str());
    let time = field.map(|field| match find(field) {
        Some(value) => {
            if !value.contains(':') && is_date_alone(value.trim()) {
                let all = xml_fields(text, options, |_| true)?.named;
                check_among(&Vec::from_iter(all.iter().map(|(name, value)| (*name, value.trim()))), field)?;
            }
            read_time(field, value, TimeSource::Text, times, line)
        }
        None => read_joined(field, |name| find(name).map(|value| value.trim().into()), times, line),
    });
    Ok((element, time.transpose()?))
}

/// Where an item's element is, and some of its attributes and children.
struct XmlFields<'a> {
    element: Range<usize>,
    named: Vec<(&'a str, String)>,
}

fn xml_fields<'a>(
    text: &'a str,
    options: &DecodeOptions,
    wants: impl Fn(&str) -> bool,
) -> Result<XmlFields<'a>, ItemError> {
    let mut reader = XmlReader::new(text);
    let mut element = 0..0;
    let mut named = Vec::<(&str, String)>::new();
    let is_wanted = |name: &str, named: &[(&str, String)]| {
        wants(name) && named.len() < MAX_NEIGHBOURS && named.iter().all(|(it, _)| *it != name)
    };
    let mut is_in_field = false;
    while let Some(event) = reader.read()? {
        match (event, reader.depth()) {
            (XmlEvent::Open(tag), depth) if depth > options.max_depth => {
                return Err(Cause::TooDeep(options.max_depth).at_offset(tag.offset));
            }
            (XmlEvent::Open(tag), 1) => {
                element.start = tag.offset;
                let attributes = tag.attributes.into_iter().filter(|attribute| is_wanted(attribute.name, &[]));
                named.extend(attributes.map(|attribute| (attribute.name, attribute.value.into_owned())));
            }
            (XmlEvent::Open(tag), 2) if is_wanted(tag.name, &named) => {
                named.push((tag.name, String::new()));
                is_in_field = true;
            }
            (XmlEvent::Text(piece, _), _) if is_in_field => {
                named.last_mut().expect("a field is open").1.push_str(&piece)
            }
            (XmlEvent::Close, 1) => is_in_field = false,
            (XmlEvent::Close, 0) => element.end = reader.offset(),
            _ => {}
        }
    }
    Ok(XmlFields { element, named })
}

/// Finds, in the first part of an item, an end tag that does not match the open element.
pub(crate) fn stray_end_tag(start: &[u8]) -> Option<ItemError> {
    let mut reader = XmlReader::new(start.utf8_chunks().next()?.valid());
    let error = std::iter::from_fn(|| reader.read().transpose()).find_map(Result::err);
    error.filter(XmlError::is_stray_end).map(ItemError::from)
}

fn read_time(
    field: &str,
    value: &str,
    source: TimeSource,
    times: &mut TimeReader,
    line: u64,
) -> Result<Timestamp, ItemError> {
    Ok(times.read(value, source, line).map_err(|error| Cause::BadTime(excerpt(field), error))?.at)
}

/// For a time field that lists several names.
fn read_joined<'a>(
    list: &str,
    find: impl Fn(&str) -> Option<Cow<'a, str>>,
    times: &mut TimeReader,
    line: u64,
) -> Result<Timestamp, ItemError> {
    let fields = find_fields(list, find).map_err(|missing| Cause::NoTime(excerpt(missing)))?;
    let values = Vec::from_iter(fields.iter().map(|(_, value)| &**value));
    let mut text = String::new();
    let joined = Joiner::new(fields.iter().map(|(name, _)| *name)).join(&values, &mut text);
    joined.map_err(|error| Cause::BadTime(excerpt(list), error))?;
    read_time(list, &text, TimeSource::Text, times, line)
}
