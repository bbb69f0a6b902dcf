mod actions;
mod disks;
mod model;
mod world;

pub use world::World;
