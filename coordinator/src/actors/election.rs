//! The election actor: it campaigns while a standby, and renews its claim while the leader.

use std::rc::Rc;
use std::time::Duration;

use actix::prelude::*;
use reknit_protocol::Term;

use super::messages;
use super::registry::{Deposed, Elected, Registry, StoreReachable};
use crate::store::{Store, StoreError};

const CAMPAIGN_PAUSE: Duration = Duration::from_millis(100);
const RENEW_PAUSE: Duration = Duration::from_millis(400);

pub struct Election {
    store: Rc<dyn Store>,
    registry: Addr<Registry>,
    standing: Standing,
    reachable: bool,
    resigned: bool,
}

#[derive(Clone, Copy)]
enum Standing {
    Standby,
    /// The term is ours, and the records are still to be read.
    Won(Term),
    Leading(Term),
}

/// Asks for one round with the store, and its outcome. Rounds go on by themselves after the first that succeeds.
pub struct Round;
pub struct Resign;

messages!(Round => Result<(), StoreError>, Resign => ());

impl Election {
    pub fn new(store: Rc<dyn Store>, registry: Addr<Registry>) -> Election {
        Election { store, registry, standing: Standing::Standby, reachable: true, resigned: false }
    }

    fn round(&self) -> ResponseActFuture<Self, Result<(), StoreError>> {
        let (store, registry, mut standing) = (self.store.clone(), self.registry.clone(), self.standing);
        let round = async move {
            let outcome = standing.advance(&*store, &registry).await;
            (standing, outcome)
        };
        Box::pin(round.into_actor(self).map(|(standing, outcome), election, _| {
            election.standing = standing;
            outcome
        }))
    }

    fn schedule(&self, ctx: &mut Context<Self>) {
        let pause = if matches!(self.standing, Standing::Leading(_)) { RENEW_PAUSE } else { CAMPAIGN_PAUSE };
        ctx.run_later(pause, |election, ctx| {
            if election.resigned {
                return;
            }
            ctx.wait(election.round().map(|outcome, election, ctx| {
                match (&outcome, election.reachable) {
                    (Err(error), true) => tracing::warn!("cannot reach etcd ({error}); trying again"),
                    (Ok(()), false) => tracing::info!("etcd is back"),
                    _ => {}
                }
                election.reachable = outcome.is_ok();
                election.registry.do_send(StoreReachable(election.reachable));
                election.schedule(ctx);
            }));
        });
    }
}

impl Standing {
    /// Rule 5: first take the term, then read the stored views.
    async fn advance(&mut self, store: &dyn Store, registry: &Addr<Registry>) -> Result<(), StoreError> {
        match *self {
            Standing::Standby => *self = store.campaign().await?.map_or(Standing::Standby, Standing::Won),
            Standing::Won(term) | Standing::Leading(term) => match store.renew(term).await {
                Err(StoreError::Deposed) => {
                    registry.do_send(Deposed(term));
                    *self = Standing::Standby;
                }
                other => other?,
            },
        }
        if let Standing::Won(term) = *self {
            registry.do_send(Elected { term, records: store.load().await? });
            *self = Standing::Leading(term);
        }
        Ok(())
    }
}

impl Actor for Election {
    type Context = Context<Self>;
}

impl Handler<Round> for Election {
    type Result = ResponseActFuture<Self, Result<(), StoreError>>;

    fn handle(&mut self, _: Round, _: &mut Context<Self>) -> Self::Result {
        Box::pin(self.round().map(|outcome, election, ctx| outcome.inspect(|()| election.schedule(ctx))))
    }
}

impl Handler<Resign> for Election {
    type Result = ResponseFuture<()>;

    fn handle(&mut self, _: Resign, _: &mut Context<Self>) -> Self::Result {
        self.resigned = true;
        let store = self.store.clone();
        Box::pin(async move {
            if let Err(error) = store.resign().await {
                tracing::warn!("could not give up the lead ({error}); a standby takes over when the lease runs out");
            }
        })
    }
}
