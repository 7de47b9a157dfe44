#!/usr/bin/env bash
# A real Kafka (one node, KRaft) and a real Redis on loopback, for the tests and for trying --kafka and --redis.
#
#   scripts/services.sh install             Java, Maven and Redis where they are missing, and Kafka's jars
#   scripts/services.sh start [kafka|redis] installs, starts in the background, and waits until they answer
#   scripts/services.sh stop [kafka|redis]  their data stays in SERVICES_DIR
#
# SERVICES_DIR (.services/run), KAFKA_PORT (9092), KAFKA_CONTROLLER_PORT (9093) and REDIS_PORT (6379) say where.
# KAFKA_SETTINGS names a properties file that overrides the broker's.
set -euo pipefail

root=$(cd "$(dirname "$0")/.." && pwd)
dir=${SERVICES_DIR:-$root/.services/run}
kafka_port=${KAFKA_PORT:-9092}
controller_port=${KAFKA_CONTROLLER_PORT:-9093}
redis_port=${REDIS_PORT:-6379}
jars=$root/.services/kafka-$(cksum <"$root/scripts/kafka-pom.xml" | cut -d' ' -f1)

source "$root/scripts/common.sh"

install_redis() { require redis-server redis-server; }

install_kafka() {
  require java default-jre-headless
  [ -d "$jars" ] && return
  require mvn maven
  mvn --quiet --batch-mode --file "$root/scripts/kafka-pom.xml" dependency:copy-dependencies -DoutputDirectory="$jars.partial"
  mv "$jars.partial" "$jars"
}

answers() { (exec 3<>"/dev/tcp/127.0.0.1/$1") 2>/dev/null; }

# The id of a service that this script started. After a reboot another process may have that id, so its command is checked.
running() {
  local pid
  pid=$(cat "$dir/$1.pid" 2>/dev/null) && ps -ww -o args= -p "$pid" | grep -v defunct | grep -qE "$dir/kafka|redis-server" && echo "$pid"
}

launch() { # a name, a port, the line that its log has once it is ready, and the command
  local name=$1 port=$2 ready=$3
  shift 3
  answers "$port" && fail "port $port is in use; set ${name^^}_PORT"
  nohup "$@" >"$dir/$name.log" 2>&1 </dev/null &
  echo $! >"$dir/$name.pid"
  for _ in $(seq 1200); do
    grep -q "$ready" "$dir/$name.log" && return
    kill -0 $! 2>/dev/null || break
    sleep 0.1
  done
  tail -n 20 "$dir/$name.log" >&2
  fail "$name did not start; see $dir/$name.log"
}

start_redis() {
  launch redis "$redis_port" "Ready to accept" redis-server --bind 127.0.0.1 --port "$redis_port" --dir "$dir" --appendonly yes
  echo "Redis: --redis redis://127.0.0.1:$redis_port"
}

start_kafka() {
  cat - ${KAFKA_SETTINGS:+"$KAFKA_SETTINGS"} >"$dir/kafka.properties" <<EOF
process.roles=broker,controller
node.id=1
listeners=PLAINTEXT://127.0.0.1:$kafka_port,CONTROLLER://127.0.0.1:$controller_port
controller.quorum.bootstrap.servers=127.0.0.1:$controller_port
controller.listener.names=CONTROLLER
listener.security.protocol.map=CONTROLLER:PLAINTEXT,PLAINTEXT:PLAINTEXT,SSL:SSL,SASL_PLAINTEXT:SASL_PLAINTEXT,SASL_SSL:SASL_SSL
inter.broker.listener.name=PLAINTEXT
log.dirs=$dir/kafka
auto.create.topics.enable=false
offsets.topic.num.partitions=1
offsets.topic.replication.factor=1
transaction.state.log.replication.factor=1
transaction.state.log.min.isr=1
log.cleaner.dedupe.buffer.size=8388608
broker.heartbeat.interval.ms=500
broker.session.timeout.ms=3000
EOF
  local java=(java -Xmx512m -XX:+UseSerialGC -XX:TieredStopAtLevel=1 -cp "$jars/*")
  if [ ! -f "$dir/kafka/meta.properties" ]; then
    "${java[@]}" kafka.tools.StorageTool format --standalone --cluster-id outrider-local-kafka-A --config "$dir/kafka.properties" \
      >"$dir/kafka.log" 2>&1 || fail "cannot format Kafka's folder; see $dir/kafka.log"
  fi
  launch kafka "$kafka_port" "Kafka Server started" "${java[@]}" kafka.Kafka "$dir/kafka.properties"
  echo "Kafka: --kafka 127.0.0.1:$kafka_port"
}

action=${1:-}
case "$action ${2:-all}" in
  install\ all | start\ all | stop\ all) services="redis kafka" ;;
  install\ kafka | start\ kafka | stop\ kafka | install\ redis | start\ redis | stop\ redis) services=$2 ;;
  *) fail "usage: $0 install|start|stop [kafka|redis]" ;;
esac
for service in $services; do
  if [ "$action" = stop ]; then
    if pid=$(running "$service"); then
      kill "$pid"
      while running "$service" >/dev/null; do sleep 0.1; done
    fi
    rm -f "$dir/$service.pid"
    continue
  fi
  "install_$service"
  if [ "$action" = start ]; then
    mkdir -p "$dir"
    chmod 700 "$dir"
    dir=$(cd "$dir" && pwd)
    if running "$service" >/dev/null; then echo "$service is already running"; else "start_$service"; fi
  fi
done
