//! The HTTP routes: metrics, health and status. None of them changes anything.

use std::io;
use std::net::TcpListener;

use actix::Addr;
use actix_web::dev::Server;
use actix_web::web::{Data, get};
use actix_web::{App, HttpResponse, HttpServer};

use crate::actors::{GetStatus, IsReady, Registry};
use crate::metrics::Metrics;

/// Further ones wait. One that sends no request is closed after five seconds.
const MOST_CONNECTIONS: usize = 2048;

pub fn serve(listener: TcpListener, registry: Addr<Registry>, metrics: Metrics) -> io::Result<Server> {
    let app = move || {
        App::new()
            .app_data(Data::new(registry.clone()))
            .app_data(Data::new(metrics.clone()))
            .route("/", get().to(async || "Reknit coordinator: /api/v1/status /metrics /healthz /readyz\n"))
            .route("/healthz", get().to(health))
            .route("/readyz", get().to(readiness))
            .route("/metrics", get().to(scrape))
            .route("/api/v1/status", get().to(status))
    };
    Ok(HttpServer::new(app).workers(1).max_connections(MOST_CONNECTIONS).disable_signals().listen(listener)?.run())
}

fn unavailable(why: &'static str) -> HttpResponse {
    HttpResponse::ServiceUnavailable().body(why)
}

async fn health(registry: Data<Addr<Registry>>) -> HttpResponse {
    registry.send(IsReady).await.map_or_else(|_| unavailable("stopping\n"), |_| HttpResponse::Ok().body("ok\n"))
}

async fn readiness(registry: Data<Addr<Registry>>) -> HttpResponse {
    match registry.send(IsReady).await {
        Ok(true) => HttpResponse::Ok().body("ok\n"),
        _ => unavailable("a standby that cannot reach the store\n"),
    }
}

async fn scrape(metrics: Data<Metrics>) -> HttpResponse {
    HttpResponse::Ok().content_type(prometheus::TEXT_FORMAT).body(metrics.render())
}

async fn status(registry: Data<Addr<Registry>>) -> HttpResponse {
    registry.send(GetStatus).await.map_or_else(|_| unavailable("stopping\n"), |status| HttpResponse::Ok().json(status))
}
