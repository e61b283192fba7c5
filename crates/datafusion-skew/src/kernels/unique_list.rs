//! Uses a short `Vec` as an insertion-ordered set, for items that need not implement `Hash`.

/// Returns the index of `item` in `list`, appending it first if it is absent.
pub(crate) fn get_or_insert_index<T: PartialEq>(list: &mut Vec<T>, item: T) -> usize {
    get_or_insert_index_by(list, item, T::eq)
}

/// Like [`get_or_insert_index`], with `is_equal` as the equality test.
pub(crate) fn get_or_insert_index_by<T>(
    list: &mut Vec<T>,
    item: T,
    is_equal: impl Fn(&T, &T) -> bool,
) -> usize {
    list.iter().position(|existing| is_equal(existing, &item)).unwrap_or_else(|| {
        list.push(item);
        list.len() - 1
    })
}

#[cfg(test)]
mod tests {
    #[test]
    fn equal_items_share_an_index() {
        let mut list = Vec::new();
        assert_eq!(
            ["b", "a", "b"].map(|item| super::get_or_insert_index(&mut list, item)),
            [0, 1, 0]
        );
        assert_eq!(list, ["b", "a"]);
    }
}
