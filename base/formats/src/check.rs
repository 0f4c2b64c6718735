//! Checks one item, and reads its time.

use std::borrow::Cow;
use std::ops::Range;

use crate::xml::{XmlError, XmlEvent, XmlReader};
use hourglass_model::{Timestamp, excerpt, json_field, json_string};

use crate::dates::{TimeReader, TimeSource};
use crate::error::{Cause, ItemError, Place};
use crate::{DecodeError, DecodeOptions, json_syntax};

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
        .and_then(|()| json_item(text, options, &mut TimeReader::new(options.spelling), 1));
    Ok((payload, time.map_err(|error| error.within(text.as_bytes(), Place::START))?))
}

/// Checks that `text` is one XML document within the limits. Returns its element, with LF line ends, and its time.
pub fn check_xml<'a>(text: &'a str, options: &DecodeOptions) -> Result<(Cow<'a, str>, Option<Timestamp>), DecodeError> {
    let place = |error: ItemError| error.within(text.as_bytes(), Place::START);
    let (element, time) = xml_item(text, options, &mut TimeReader::new(options.spelling), 1).map_err(place)?;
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
    let value = json_field(text, field).or_else(|| field.split('.').try_fold(text, json_field));
    match value.and_then(json_string) {
        Some(text) => read_time(field, Some(&text), TimeSource::Text, times, line).map(Some),
        None => read_time(field, value, TimeSource::JsonNumber, times, line).map(Some),
    }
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
    let mut time = None::<String>;
    let mut is_in_field = false;
    while let Some(event) = reader.read()? {
        match (event, reader.depth()) {
            (XmlEvent::Open(tag), depth) if depth > options.max_depth => {
                return Err(Cause::TooDeep(options.max_depth).at_offset(tag.offset));
            }
            (XmlEvent::Open(tag), 1) => {
                element.start = tag.offset;
                let attribute = tag.attributes.into_iter().find(|attribute| Some(attribute.name) == field);
                time = attribute.map(|attribute| attribute.value.into_owned());
            }
            (XmlEvent::Open(tag), 2) if time.is_none() && Some(tag.name) == field => {
                time = Some(String::new());
                is_in_field = true;
            }
            (XmlEvent::Text(piece, _), _) if is_in_field => time.get_or_insert_default().push_str(&piece),
            (XmlEvent::Close, 1) => is_in_field = false,
            (XmlEvent::Close, 0) => element.end = reader.offset(),
            _ => {}
        }
    }
    Ok((element, field.map(|field| read_time(field, time.as_deref(), TimeSource::Text, times, line)).transpose()?))
}

/// Finds, in the first part of an item, an end tag that does not match the open element.
pub(crate) fn stray_end_tag(start: &[u8]) -> Option<ItemError> {
    let mut reader = XmlReader::new(start.utf8_chunks().next()?.valid());
    let error = std::iter::from_fn(|| reader.read().transpose()).find_map(Result::err);
    error.filter(XmlError::is_stray_end).map(ItemError::from)
}

fn read_time(
    field: &str,
    value: Option<&str>,
    source: TimeSource,
    times: &mut TimeReader,
    line: u64,
) -> Result<Timestamp, ItemError> {
    let value = value.ok_or_else(|| Cause::NoTime(excerpt(field)))?;
    Ok(times.read(value, source, line).map_err(|error| Cause::BadTime(excerpt(field), error))?.at)
}
