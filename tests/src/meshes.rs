//! The data path alone: meshes with no coordinator and no worker around them.

use std::net::Ipv4Addr;
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use reknit_collectives::{Error, Mesh, Result, Team, Transport};
use reknit_protocol::{Endpoint, Incarnation, Member, Profile, ViewId, WorkerId};

/// One mesh for each transport. `adjust` may change the endpoint that the others are told.
pub fn meshes(transports: &[Transport], adjust: impl Fn(&mut Endpoint)) -> Vec<(Mesh, Team)> {
    let member = |(number, &transport): (usize, &Transport)| {
        let id = WorkerId { name: format!("r{number}"), incarnation: Incarnation(number as u64) };
        let mesh = Mesh::new(id.incarnation, transport);
        let mut endpoint = mesh.listen(Ipv4Addr::LOCALHOST.into()).unwrap();
        adjust(&mut endpoint);
        (
            mesh,
            Member {
                profile: Arc::new(Profile { id, labels: Default::default(), endpoint, replica: None }),
                since: ViewId(1),
            },
        )
    };
    let (meshes, members): (Vec<_>, Vec<_>) = transports.iter().enumerate().map(member).unzip();
    let team = |number| Team::new("world", members.clone(), Incarnation(number)).unwrap();
    meshes.into_iter().zip((0..members.len() as u64).map(team)).collect()
}

pub fn on_each<T: Send>(meshes: &[(Mesh, Team)], program: impl Fn(&Mesh, &Team) -> T + Sync) -> Vec<T> {
    thread::scope(|scope| {
        let threads: Vec<_> = meshes.iter().map(|(mesh, team)| scope.spawn(|| program(mesh, team))).collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    })
}

pub fn patient(stuck: Duration) -> Result<()> {
    if stuck < crate::PATIENCE { Ok(()) } else { Err(Error::Interrupted) }
}
