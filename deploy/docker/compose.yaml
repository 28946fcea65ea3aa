name: milmd

x-member: &member
  build: {context: ../.., dockerfile: deploy/docker/Dockerfile}
  # Compose mounts secrets with their owner and mode, so only the keys' owner can read them.
  user: ${MILMD_USER:?set it to the uid:gid that owns the certificates}
  secrets: [ca.pem, member.pem]
  volumes: ["${MILMD_DATA:?set it to the directory of your data}:/data"]
  read_only: true
  tmpfs: ["/tmp:mode=1777"]
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  init: true

services:
  scheduler:
    <<: *member
    command: start-dask.sh scheduler

  worker:
    <<: *member
    # /tmp is memory here, so workers spill beside the data.
    command: start-dask.sh worker tls://scheduler:8786 --local-directory /data
    depends_on: [scheduler]
    deploy:
      replicas: 2
      resources:
        limits: {cpus: "1", memory: 2G} # Dask sizes a worker to its container

  jupyter:
    <<: *member
    # Jupyter makes a random token and prints it in its log.
    command: jupyter lab --no-browser --ip 0.0.0.0
    ports: ["127.0.0.1:8888:8888"]
    environment:
      DASK_SCHEDULER_ADDRESS: tls://scheduler:8786
    depends_on: [scheduler]

secrets:
  ca.pem: {file: ../tls/ca.pem}
  member.pem: {file: ../tls/member.pem}
