//! Just enough HTTP for a Prometheus scrape.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};

use super::{answer_each, metrics};
use crate::server::Running;

const REQUEST_BYTES_MAX: usize = 8192;
const HEADERS_MAX: usize = 64;
const SCRAPE_TIME_MAX: Duration = Duration::from_secs(5);

pub(crate) async fn serve_metrics(
    listener: std::net::TcpListener,
    running: Arc<Running>,
) -> io::Result<()> {
    listener.set_nonblocking(true)?;
    let listener = TcpListener::from_std(listener)?;
    let answer = |(stream, _)| {
        let answered = tokio::time::timeout(SCRAPE_TIME_MAX, answer(stream, running.clone()));
        async { answered.await? }
    };
    answer_each(|| listener.accept(), answer).await;
    Ok(())
}

async fn answer(mut stream: TcpStream, running: Arc<Running>) -> io::Result<()> {
    let mut bytes = Vec::new();
    let (status, body) = loop {
        let room = (REQUEST_BYTES_MAX - bytes.len()) as u64;
        let is_cut_short = (&mut stream).take(room).read_buf(&mut bytes).await? == 0;
        let mut headers = [httparse::EMPTY_HEADER; HEADERS_MAX];
        let mut request = httparse::Request::new(&mut headers);
        let parsed = request.parse(&bytes);
        let path = request.path.and_then(|target| target.split('?').next());
        match (parsed, request.method, path) {
            (Ok(httparse::Status::Partial), ..) if !is_cut_short => {}
            (Ok(httparse::Status::Partial) | Err(_), ..) => break ("400 Bad Request", None),
            (_, Some("GET"), Some("/metrics")) => break ("200 OK", Some(metrics::text(&running)?)),
            _ => break ("404 Not Found", None),
        }
    };
    let body = body.unwrap_or_else(|| "GET /metrics is all that is served here\n".to_owned());
    let (format, length) = (prometheus::TEXT_FORMAT, body.len());
    let response = format!(
        "HTTP/1.1 {status}\r\nContent-Type: {format}; charset=utf-8\r\n\
         Content-Length: {length}\r\nConnection: close\r\n\r\n{body}"
    );
    stream.write_all(response.as_bytes()).await
}
