//! Checks one item, and reads its time.

use std::borrow::Cow;
use std::ops::Range;

use crate::xml::{XmlError, XmlEvent, XmlReader};
use hourglass_model::{Timestamp, excerpt, json_field, json_string};

use crate::dates::{Joiner, TimeReader, TimeSource, check_neighbours, find_fields};
use crate::error::{Cause, ItemError, Place};
use crate::{DecodeError, DecodeOptions, json_syntax};

/// The keys under which JSON has a time of day beside its date.
const CLOCK_KEYS: [&str; 3] = ["time", "Time", "TIME"];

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
    if !value.contains(':')
        && let Some(clock) = CLOCK_KEYS.iter().find_map(|key| Some((*key, json_string(json_field(text, key)?)?)))
    {
        let fields = [(field.as_str(), &*value), (clock.0, &*clock.1)];
        check_neighbours(&fields, 0, false).map_err(|error| Cause::BadTime(excerpt(field), error))?;
    }
    read_time(field, &value, TimeSource::Text, times, line).map(Some)
}

/// Checks all but the size of an XML item, and returns where its element is, and its time.
pub(crate) fn xml_item(
    text: &str,
    options: &DecodeOptions,
    times: &mut TimeReader,
    line: u64,
) -> Result<(Range<usize>, Option<Timestamp>), ItemError> {
    let field = options.time_field.as_deref();
    let mut reader = XmlReader::new(text);
    let mut element = 0..0;
    // The attributes and children whose names occur in the time field.
    let mut named = Vec::<(&str, String)>::new();
    let is_wanted = |name: &str, named: &[(&str, String)]| {
        field.is_some_and(|field| field.split(',').any(|it| it.trim() == name))
            && named.iter().all(|(it, _)| *it != name)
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
    let find = |name: &str| named.iter().find(|(it, _)| *it == name).map(|(_, value)| value.as_str());
    let time = field.map(|field| match find(field) {
        Some(value) => read_time(field, value, TimeSource::Text, times, line),
        None => read_joined(field, |name| find(name).map(|value| value.trim().into()), times, line),
    });
    Ok((element, time.transpose()?))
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
