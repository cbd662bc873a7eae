# An image for `hcedge serve` on a CPU. It holds no model: mount a bundle at /models/current. See docs/serving.md.
FROM debian:bookworm-slim AS base
RUN apt-get update && apt-get install -y --no-install-recommends ca-certificates python3 \
    && rm -rf /var/lib/apt/lists/*

FROM base AS build
RUN apt-get update && apt-get install -y --no-install-recommends python3-venv
# Further extras of hcedge, as in --build-arg EXTRAS=heic,video,openvino,ocr.
ARG EXTRAS=""
COPY . /source
RUN python3 -m venv /opt/hcedge \
    && /opt/hcedge/bin/pip install --no-cache-dir "/source[cpu,serve${EXTRAS:+,$EXTRAS}]" \
    && /opt/hcedge/bin/pip uninstall -y pip setuptools

FROM base
# Further Debian packages. A bundle with a Tesseract script needs --build-arg PACKAGES=tesseract-ocr.
ARG PACKAGES=""
RUN if [ -n "$PACKAGES" ]; then \
    apt-get update && apt-get install -y --no-install-recommends $PACKAGES && rm -rf /var/lib/apt/lists/*; fi
RUN useradd --uid 10001 --no-create-home --shell /usr/sbin/nologin hcedge && install -d -o hcedge -m 700 /known
COPY --from=build /opt/hcedge /opt/hcedge
ENV PATH=/opt/hcedge/bin:$PATH HCEDGE_CACHE=/tmp/hcedge HF_HOME=/tmp/huggingface TMPDIR=/tmp
USER 10001
EXPOSE 8000
HEALTHCHECK --start-period=60s CMD ["python3", "-c", "import urllib.request as r; r.build_opener(r.ProxyHandler({})).open('http://127.0.0.1:8000/health')"]
ENTRYPOINT ["hcedge", "serve", "--host", "0.0.0.0"]
CMD ["/models/current"]
