//! XML on one line.

/// Removes line breaks without changing what an XML parser reads. A break in text becomes a character reference, and
/// one in markup a space.
pub(super) fn on_one_line(xml: &str) -> String {
    let xml = xml.trim().replace("\r\n", "\n").replace('\r', "\n");
    let mut line = String::new();
    let mut rest = xml.as_str();
    let mut depth = 0_usize;
    while !rest.is_empty() {
        let through = |close: &str| rest.find(close).map_or(rest.len(), |at| at + close.len());
        let (length, line_break) = if rest.starts_with("<![CDATA[") {
            (through("]]>"), "]]>&#10;<![CDATA[")
        } else if rest.starts_with("<!--") {
            (through("-->"), " ")
        } else if rest.starts_with("<?") {
            (through("?>"), " ")
        } else if rest.starts_with('<') {
            let tag = &rest[..tag_length(rest)];
            if tag.starts_with("</") {
                depth = depth.saturating_sub(1);
            } else if !tag.starts_with("<!") && !tag.ends_with("/>") {
                depth += 1;
            }
            (tag.len(), " ")
        } else {
            (rest.find('<').unwrap_or(rest.len()), if depth == 0 { "" } else { "&#10;" })
        };
        line += &rest[..length].replace('\n', line_break);
        rest = &rest[length..];
    }
    line
}

/// The length of a tag, through the first `>` that is not in an attribute's value.
fn tag_length(tag: &str) -> usize {
    let mut quote = None;
    for (at, byte) in tag.bytes().enumerate() {
        match (quote, byte) {
            (None, b'>') => return at + 1,
            (None, b'"' | b'\'') => quote = Some(byte),
            (Some(open), _) if open == byte => quote = None,
            _ => {}
        }
    }
    tag.len()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn xml_on_one_line_is_the_same_document() {
        let xml = "<?xml version='1.0'?>\r\n<a\nb='>\n'>x\r\n<c/><!-- it's\n--><![CDATA[<\n]]></a>\n<!---->";
        let line = "<?xml version='1.0'?><a b='> '>x&#10;<c/><!-- it's --><![CDATA[<]]>&#10;<![CDATA[]]></a><!---->";
        assert_eq!(on_one_line(xml), line);
    }
}
