//! Keeps one path of a draft tree, with a letter standing in for each position's keys and values.

use blockdraft_kv::{BlockTable, PAGE_LEN, PagePool};

fn main() {
    let (mut pool, mut table) = (PagePool::new(), BlockTable::new());
    let nodes = ['c', 'x', 'a', 'y', 't'];
    table.reserve(&mut pool, nodes.len());
    let mut storage = vec![' '; pool.pages() * PAGE_LEN];
    for (node, letter) in nodes.into_iter().enumerate() {
        storage[table.slot(table.len() + node)] = letter;
    }

    for copy in table.commit(&[0, 2, 4]) {
        storage[copy.to] = storage[copy.from];
    }
    let kept: String = (0..table.len()).map(|position| storage[table.slot(position)]).collect();
    assert_eq!(kept, "cat");
    println!("{kept}");
}
