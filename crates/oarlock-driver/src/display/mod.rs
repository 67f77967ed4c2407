//! The terminal: ranks' output, Oarlock's own lines, and the live table below them.

mod console;
mod live;
mod screen;
mod table;

pub use self::console::{Console, Labels};
pub use self::live::shown_ranks;
pub(crate) use self::live::{Feed, Live, Shown};
pub use self::screen::Screen;
pub(crate) use self::table::Table;
pub use self::table::transfer_line;
