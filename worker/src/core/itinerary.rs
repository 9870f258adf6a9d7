//! The loops that a program has opened, and its search for the job's.
//!
//! A joiner or a resumed job runs the program from the top, with fresh state and without the results of past maps. It
//! may take other branches than the job took, so it looks for the job's place, and then adopts that loop's number.

use std::collections::{BTreeMap, BTreeSet};
use std::panic::Location;
use std::sync::Arc;

use reknit_protocol::{Place, Stop, Tally, Trail};

use crate::site::Site;

/// How many loops, and how many call paths, a trail tells of.
const RECENT: usize = 16;
const MOST_PATHS: usize = 256;
/// A search is given up once it has passed one call more than ten times as often as the job did, plus this many.
const MOST_PASSES: u64 = 10_000;

const CURE: &str = "Past loops yield nothing and past maps give None, so the program must come there without their \
    results: validate and stop inside one loop, or let None take the branch. If the program has been edited, give \
    that loop its old place as its name";

/// The error for a program that has gone on, as `how` says, without the `save` at `place`.
pub fn missed_save(place: &Place, how: &str) -> String {
    format!(
        "the job has resumed from the save() at {place}, but {how} without passing that call again. A save() between \
         loops must not depend on what it saves; call it in any case"
    )
}

/// What a program that looks for the job's loop is to do with the one that it is in.
#[derive(Debug, PartialEq)]
pub(super) enum Finding {
    Skip,
    /// It is the job's loop, which has this number.
    Arrive(u32),
    /// Ask for a plan. It has arrived, or it is ahead of the job.
    Stay,
    Refuse(String),
}

#[derive(Debug)]
struct Search {
    number: u32,
    /// A checkpoint of the first release has none, and is found by its number.
    trail: Option<Arc<Trail>>,
    has_arrived: bool,
}

#[derive(Debug, Default)]
pub struct Itinerary {
    /// The number of the latest loop, and how many there have been.
    number: u32,
    count: u32,
    site: Site,
    trail: Arc<Trail>,
    /// That loop's part in the tallies.
    tally: Tally,
    visits: BTreeMap<String, u64>,
    rounds: BTreeSet<String>,
    /// The call paths whose number of loops can depend on results.
    uncertain: BTreeSet<String>,
    /// Rust's calls, in the order in which the program first came to them.
    callers: Vec<(&'static str, Location<'static>)>,
    search: Option<Search>,
    /// The site of a checkpoint that a first loop with another site has resumed.
    displaced: Option<String>,
}

impl Itinerary {
    /// The site of a call in Rust. Lines may be added, so calls in one column of one file are told apart by their order.
    pub fn site_of(&mut self, verb: &'static str, caller: &Location<'static>) -> Site {
        if !self.callers.contains(&(verb, *caller)) {
            self.callers.push((verb, *caller));
        }
        let kind = |verb, caller: &Location<'static>| (verb, caller.file().rsplit('/').next(), caller.column());
        let earlier = self.callers.iter().take_while(|&&other| other != (verb, *caller));
        let number = earlier.filter(|(other, at)| kind(*other, at) == kind(verb, caller)).count();
        let (_, file, column) = kind(verb, caller);
        let name = format!("{verb}#{number} in column {column} of {}", file.unwrap_or_default());
        Site { is_named: false, ..Site::named(&name) }
    }

    /// The number that the next loop gets, unless it turns out to be the job's.
    pub fn next_number(&self) -> u32 {
        self.count
    }

    /// The program opens a loop with this many steps, or a map.
    pub fn open(&mut self, site: Site, steps: Option<u64>) -> Result<(), String> {
        if self.displaced.as_ref() == Some(&site.name) {
            return Err(format!(
                "the job's checkpoint is from `{}`, but an earlier loop that is new has resumed from it. Take that \
                 loop out, or start afresh in another directory",
                site.name
            ));
        }
        let mut trail = Trail { round: site.round.clone(), saved_at: None, ..Trail::clone(&self.trail) };
        if self.count > 0 {
            trail.before.push(trail.stop.clone());
            trail.before.drain(..trail.before.len().saturating_sub(RECENT));
            if trail.tallies.len() < MOST_PATHS || trail.tallies.contains_key(&self.site.path) {
                let sum = trail.tallies.entry(self.site.path.clone()).or_default();
                (sum.loops, sum.steps) = (sum.loops + 1, sum.steps.saturating_add(self.tally.steps));
                sum.left_early |= self.tally.left_early;
                sum.is_unconditional = self.site.is_in_branch == Some(false);
            }
        }
        (trail.is_named, trail.is_in_branch) = (site.is_named, site.is_in_branch == Some(true));
        let follows_map = trail.stop.is_map && self.site.path != site.path;
        trail.is_detour = steps.is_none() && follows_map && trail.is_in_branch;
        let visit = self.visits.entry(site.name.clone()).or_default();
        *visit += 1;
        trail.stop = Stop { place: Place { site: site.name.clone(), visit: *visit }, is_map: steps.is_none() };
        self.rounds.insert(site.round.clone());
        self.uncertain.extend((!site.is_exhaustive || steps.is_none()).then(|| site.path.clone()));
        self.tally = Tally { loops: 1, steps: steps.unwrap_or(0), ..Tally::default() };
        (self.number, self.count, self.site, self.trail) = (self.count, self.count + 1, site, Arc::new(trail));
        self.search.take_if(|search| search.has_arrived);
        Ok(())
    }

    /// The program has left the latest loop before its last step.
    pub fn leave_early(&mut self) {
        self.tally.left_early = true;
    }

    pub(super) fn note_that_paths_differ(&mut self) {
        if !self.trail.paths_differ {
            Arc::make_mut(&mut self.trail).paths_differ = true;
        }
    }

    pub fn trail(&self) -> &Arc<Trail> {
        &self.trail
    }

    /// The program has come again to the `save` that its state is from.
    pub fn pass_save(&mut self) {
        Arc::make_mut(&mut self.trail).saved_at = None;
    }

    pub(super) fn look_for(&mut self, target: Option<(u32, Option<Arc<Trail>>)>) {
        self.search = target.map(|(number, trail)| Search { number, trail, has_arrived: false });
    }

    pub(super) fn is_searching(&self) -> bool {
        self.search.is_some()
    }

    /// The error for a program that ends now, if it has not come to the job's loop, or to the `save` that its state is
    /// from. Rust's saves have no site, and Rust cannot tell whether one is needed again.
    pub(super) fn error_at_end(&self, resumes: bool) -> Option<String> {
        if let Some(place) = self.trail.saved_at.as_ref().filter(|place| !place.site.is_empty()) {
            return Some(missed_save(place, "has ended"));
        }
        let search = self.search.as_ref().filter(|search| !search.has_arrived)?;
        let goal = if resumes { "the loop of its checkpoint" } else { "the job's loop" };
        Some(self.refusal(search, &format!("the program has ended before {goal}")))
    }

    fn refusal(&self, search: &Search, problem: &str) -> String {
        let job = search.trail.as_ref().map_or(format!("loop {}", search.number), |trail| trail.stop.place.to_string());
        format!("{problem}. The job is at {job}, and this worker has come to {}. {CURE}", self.trail.stop.place)
    }

    /// `resumes` says that the job's place is that of a checkpoint, so that the job cannot come to this worker.
    pub(super) fn find(&mut self, resumes: bool) -> Finding {
        let Some(search) = self.search.as_ref().filter(|search| !search.has_arrived) else { return Finding::Stay };
        let Some(job) = search.trail.clone() else {
            return match self.number.cmp(&search.number) {
                std::cmp::Ordering::Less => Finding::Skip,
                std::cmp::Ordering::Equal => self.arrive(),
                std::cmp::Ordering::Greater => Finding::Stay,
            };
        };
        let own = &self.trail;
        let is_alike = own.stop.is_map == job.stop.is_map && self.number == search.number;
        // The first loop is the same one even if the program has been rearranged. But a program that skips the parts
        // which it has finished may begin after the job's loop, in another branch or round.
        let may_be_later = !job.round.is_empty() || resumes && job.is_in_branch;
        let is_first = self.number == 0 && !job.is_named && own.is_in_branch == job.is_in_branch && !may_be_later;
        // The trail is that of a member which runs other code than this worker.
        let is_foreign = job.paths_differ && !job.tallies.contains_key(&self.site.path) && own.stop != job.stop;
        if is_alike && is_foreign {
            tracing::warn!(
                "members call their loops from different places, so this worker has found the job's by counting. That \
                 is wrong if an earlier part has stopped early; give each loop a name"
            );
            return self.arrive();
        }
        if is_alike && is_first && own.stop != job.stop {
            tracing::warn!(
                "the job is at the loop {}, and this program's first loop, {}, is taken for that one. That is \
                 wrong if the program has skipped it; give each loop a name",
                job.stop.place,
                own.stop.place
            );
        }
        if own.stop == job.stop || is_alike && is_first {
            return match self.other_round(&job).or_else(|| self.missing_loop(&job)) {
                Some(_) if job.stop.is_map && !resumes => Finding::Stay,
                Some(problem) => Finding::Refuse(self.refusal(search, &problem)),
                None => {
                    resumes.then(|| self.dropped_steps(&job)).flatten().map_or_else(|| self.arrive(), Finding::Refuse)
                }
            };
        }
        if self.has_visited(&job.stop.place) || !resumes && self.is_ahead_of(&job) {
            return Finding::Stay;
        }
        let passes = |trail: &Trail| trail.tallies.get(&self.site.path).map_or(0, |tally| tally.loops);
        let is_lost = u64::from(self.number) > 100 * MOST_PASSES + u64::from(search.number);
        if is_lost || passes(own) > MOST_PASSES + 10 * passes(&job) {
            return Finding::Refuse(self.refusal(search, "the program keeps passing loops that the job never ran"));
        }
        Finding::Skip
    }

    fn has_visited(&self, place: &Place) -> bool {
        self.visits.get(&place.site).is_some_and(|&visits| visits >= place.visit)
    }

    /// Whether the job is in a branch that this worker has not taken, and can be expected to come here afterwards.
    fn is_ahead_of(&self, job: &Trail) -> bool {
        let is_within = |round: &String| round.starts_with(&job.round);
        let has_left_the_round =
            !is_within(&self.site.round) && self.rounds.range(job.round.clone()..).next().is_some_and(is_within);
        // A map is over soon, and is often in such a branch.
        let last_loop = job.before.iter().rfind(|stop| !stop.is_map).or(job.before.first());
        let is_past =
            last_loop.is_none_or(|stop| self.has_visited(&stop.place)) && !job.before.contains(&self.trail.stop);
        has_left_the_round || job.is_detour || job.stop.is_map && is_past
    }

    /// Evidence that the job came to this place in another round of the code around it.
    fn other_round(&self, job: &Trail) -> Option<String> {
        let loops = |trail: &Trail| trail.tallies.get(&self.site.path).map(|tally| tally.loops);
        let mut problem = loops(&self.trail).unwrap_or(0) < loops(job).unwrap_or(0);
        let previous = job.before.iter().position(|stop| stop.place.site == job.stop.place.site);
        let mut seen = BTreeSet::from([&job.stop.place.site]);
        for (at, Stop { place, .. }) in job.before.iter().enumerate().rev() {
            let own = self.visits.get(&place.site).copied().unwrap_or(0);
            // A rarer call may well be in a branch that this worker has not taken.
            if seen.insert(&place.site) && own > 0 && own.max(place.visit) >= job.stop.place.visit {
                problem |= own < place.visit || own > place.visit && previous.is_some_and(|previous| previous < at);
            }
        }
        let text = "the job has come to its loop in another round than this worker, or by rounds that this one has \
                    skipped; give each round's loops names of their own";
        problem.then(|| text.into())
    }

    /// Evidence that an edit has given this loop the place of another.
    fn missing_loop(&self, job: &Trail) -> Option<String> {
        let is_comparable = !self.site.is_named && !job.paths_differ && self.trail.tallies.len() < MOST_PATHS;
        let mut paths = job.tallies.iter().filter(|(_, tally)| is_comparable && tally.is_unconditional);
        let (path, _) = paths.find(|(path, _)| !self.trail.tallies.contains_key(*path))?;
        Some(format!("the job has come by `{path}`, and this program has not"))
    }

    /// The error for a program whose earlier loops are longer than when its checkpoint was written.
    fn dropped_steps(&self, job: &Trail) -> Option<String> {
        let cure = "To train them, load the checkpoint with reknit.load and start a job in another directory";
        let is_known = job.tallies.len() < MOST_PATHS;
        for (path, own) in self.trail.tallies.iter().filter(|_| is_known) {
            let theirs = job.tallies.get(path).copied().unwrap_or_default();
            let skipped = format!(
                "`{path}` now has {} steps and had {}, but the checkpoint is from the later loop {}, so the new steps \
                 are not trained",
                own.steps, theirs.steps, job.stop.place
            );
            let has_grown = own.loops == theirs.loops || theirs.loops > 0 && !self.uncertain.contains(path);
            if own.steps > theirs.steps && has_grown && !theirs.left_early {
                return Some(format!("{skipped}. {cure}"));
            } else if own.steps > theirs.steps && own.loops > theirs.loops {
                tracing::warn!("{skipped}. That is right if the job has stopped that part early. {cure}");
            }
        }
        None
    }

    fn arrive(&mut self) -> Finding {
        let Some(search) = &mut self.search else { return Finding::Stay };
        (search.has_arrived, self.number, self.count) = (true, search.number, search.number + 1);
        if let Some(job) = &search.trail {
            self.displaced = (job.stop != self.trail.stop && !job.paths_differ).then(|| job.stop.place.site.clone());
            self.visits.extend(job.before.iter().map(|Stop { place, .. }| (place.site.clone(), place.visit)));
            let Trail { stop, round, is_named, is_in_branch, .. } = Trail::clone(&self.trail);
            self.visits.insert(stop.place.site.clone(), stop.place.visit);
            self.trail = Arc::new(Trail { stop, round, is_named, is_in_branch, ..Trail::clone(job) });
        }
        Finding::Arrive(self.number)
    }
}
