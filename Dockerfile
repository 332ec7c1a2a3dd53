# docker build -t qspec .                          the server
# docker build -t qspec --build-arg EXTRAS=ray .   with replicas, or for KubeRay
ARG PYTHON=3.12

FROM python:${PYTHON}-bookworm AS build
ARG EXTRAS=
COPY . /source
RUN python -m venv /opt/qspec \
    && /opt/qspec/bin/pip install --no-cache-dir "/source${EXTRAS:+[$EXTRAS]}"

FROM python:${PYTHON}-slim-bookworm
# KubeRay's probes call wget.
RUN apt-get update \
    && apt-get install -y --no-install-recommends wget \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --create-home --uid 1000 qspec \
    && install -d -o qspec /cache
COPY --from=build /opt/qspec /opt/qspec
ENV PATH=/opt/qspec/bin:$PATH XDG_CACHE_HOME=/cache
USER qspec
WORKDIR /home/qspec
VOLUME /cache
EXPOSE 8000
ENTRYPOINT ["qspec"]
CMD ["--help"]
