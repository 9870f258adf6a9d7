# docker build --target cpu -t reknit:0.1.0 .                the `reknit` command alone
# docker build --target pytorch -t reknit:0.1.0-pytorch .    PyTorch, the Python package and the command
ARG RUST_IMAGE=rust:1-bookworm
# The two that run Reknit need a glibc at least as new as that of the one that builds it.
ARG BASE_IMAGE=debian:bookworm-slim
ARG TORCH_IMAGE=pytorch/pytorch:2.11.0-cuda12.8-cudnn9-runtime

FROM ${RUST_IMAGE} AS build
WORKDIR /src
COPY . .
RUN cargo install --locked --path cli --root /out --target-dir target

FROM ${BASE_IMAGE} AS cpu
COPY --from=build /out/bin/reknit /usr/local/bin/reknit
COPY LICENSE /usr/share/reknit/sample.txt
USER 65532:65532
EXPOSE 7470 7471 7472
CMD ["reknit", "--help"]

FROM build AS wheel
RUN apt-get update && apt-get install -y --no-install-recommends python3-pip \
    && python3 -m pip wheel --no-deps --wheel-dir /out/wheels .

FROM ${TORCH_IMAGE} AS pytorch
COPY --from=wheel /out/wheels /tmp/wheels
RUN PIP_BREAK_SYSTEM_PACKAGES=1 python -m pip install --no-cache-dir /tmp/wheels/*.whl && rm -r /tmp/wheels
COPY LICENSE /usr/share/reknit/sample.txt
COPY examples/*.py /usr/share/reknit/examples/
# torch wants a home and a user's name for its caches.
ENV HOME=/tmp USER=reknit
USER 65532:65532
EXPOSE 7470 7471 7472
CMD ["reknit", "--help"]
