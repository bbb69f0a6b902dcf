//! The examples in `--help`.

use clap::Command;

/// Each is shown under the command that it runs. A family of commands shows its first few.
pub(super) const EXAMPLES: &str = "\
perf both --size 1K --duration 30s
perf both --rate 2000 --disable-batching --warmup 5s --json
perf both orders --topics 10 --partitions 4 -t Key_Shared --consumers 16
perf produce --size 100B -n 1000000
perf consume --subscription-name audit --idle 2s
certs renew --certs data/certs --host broker.example
tenants create acme --admin-roles ops
tenants update acme --admin-roles ops,audit
tenants list --json
tokens create-secret-key --output secret.key
tokens create --secret-key secret.key --subject web --expiry-time 30d
tokens create-key-pair --output-private-key private.key --output-public-key public.key
whoami --token-file web.token
namespaces create acme/shop
namespaces set-retention acme/shop --time 7d --size 10G
namespaces set-retention acme/shop --time 1d --size -1 --hard --dry-run
namespaces explain acme/shop
namespaces set-message-ttl acme/shop --messageTTL 10m
namespaces set-backlog-quota acme/shop --limit 2G --policy producer_exception
namespaces set-backlog-quota acme/shop --type message_age --limitTime 3h --policy consumer_backlog_eviction
namespaces set-persistence acme/shop -e 3 -w 3 -a 2
namespaces set-rollover acme/shop --segment-size 64M
namespaces set-subscription-expiration-time acme/shop --time 7d
namespaces set-inactive-topic-policies acme/shop --enable-delete-while-inactive --max-inactive-duration 1d
namespaces set-deduplication acme/shop --enable
namespaces set-compaction-threshold acme/shop --threshold 100M
namespaces set-schema-compatibility-strategy acme/shop --compatibility BACKWARD
namespaces set-auto-topic-creation acme/shop --disable
namespaces set-auto-topic-creation acme/shop --enable --type partitioned --num-partitions 4
namespaces set-auto-subscription-creation acme/shop --disable
namespaces set-max-topics-per-namespace acme/shop --max-topics-per-namespace 500
namespaces set-delayed-delivery acme/shop --enable --maxDelay 7d
namespaces set-is-allow-auto-update-schema acme/shop --disable
namespaces set-schema-validation-enforce acme/shop --enable
namespaces set-offload-threshold acme/shop --size 10G --time 1d
namespaces set-offload-deletion-lag acme/shop --lag 10m
namespaces set-clusters acme/shop --clusters east,west
namespaces set-properties acme/shop --properties team=web,tier=1
namespaces grant-permission acme/shop --role web --actions produce,consume
namespaces grant-subscription-permission acme/shop --subscription billing --roles till,audit
namespaces clear-backlog acme/shop --subscription billing --dry-run
namespaces delete acme/shop --force --dry-run
transactions list --topic orders
transactions show 3:1841
transactions abort 3:1841 --dry-run
topics list public/default
topics create-partitioned-topic orders --partitions 4
topics stats orders
topics explain orders
topics update-partitioned-topic orders --partitions 8
topics delete-partitioned-topic orders --dry-run
topics create-subscription orders --subscription billing --messageId earliest
topics peek-messages orders-partition-0 --subscription billing --count 10
topics examine-messages events --initialPosition earliest --messagePosition 3
topics get-message-by-id events --ledgerId 12 --entryId 0
topics get-message-id events --datetime 2026-01-31T12:00:00Z
topics find orders --key customer-42 --from 1d
topics find orders --property region=eu --contains refund --json
topics unacknowledged orders --subscription billing
topics acknowledge orders --subscription billing --message-id 12:0:3
topics replay orders-billing-DLQ --from 2h --dry-run
topics erase orders --key customer-42 --dry-run
topics erase events --message-id 12:0:3 --wait-complete
namespaces erase acme/shop --keys-from customers.txt
erasures list
erasures show 1a2b3c4d5e6f7a8b --json
erasures verify receipt.json --key customer-42
topics reset-cursor orders --subscription billing --time 1h
topics reset-cursor events --subscription billing --messageId 12:0
topics skip events --subscription billing --count 10
topics expire-messages orders --subscription billing --expireTime 1d --dry-run
topics trim events --before 7d --dry-run
topics compact prices
topics compaction-status prices --wait-complete
topics offload events --size-threshold 1G
topics offload-status events --wait-complete
topics terminate events
topics lookup orders
topics set-retention orders --time 30d --size -1
topics set-message-ttl orders --messageTTL 10m
topics set-backlog-quota orders --limit 2G --policy producer_request_hold
topics set-deduplication orders --enable
topics set-compaction-threshold prices --threshold 100M
topics set-max-message-size orders --max-message-size 100K
topics grant-permission orders --role web --actions produce
schemas upload orders --type AVRO --filename order.avsc
schemas compatibility orders --type AVRO --filename order.avsc
schemas get orders --all-version
schemas delete orders
schemas upload names --type STRING
clusters set-retention --time 7d --size -1
clusters policies
clusters create west --url http://west.example:8080
clusters create west --url-secure https://west.example:8080 --auth-parameters file:///etc/geminga/west.token
clusters create old --url http://pulsar.example:8080 --broker-url pulsar://pulsar.example:6650
brokers list
bookies list
bookies usage
deletion pause acme/shop
deletion resume acme/shop --dry-run
import --from-admin http://pulsar.example:8080 --dry-run
import --from-admin https://pulsar.example:8443 --from-token-file pulsar.token --tenant acme
import --from-admin http://pulsar.example:8080 --namespace acme/shop --with-idle-policies
import --from-admin http://pulsar.example:8080 --namespace acme/shop --with-messages --follow --rate 50M
import --from-admin http://pulsar.example:8080 --namespace acme/shop --verify
cut-over acme/shop --from-admin http://pulsar.example:8080 --dry-run
cut-over acme/shop --from-admin http://pulsar.example:8080 --redirect pulsar://geminga.example:6650
topics translate-id acme/shop/orders --message-id 12:345
topics set-replicated-subscription-status acme/shop/orders --subscription billing --enable
capacity --window 7d --rate 10M/s --write-quorum 3
produce orders -m coffee -k table-7 -p waiter=Ada
produce reminders -m call-back --delay 10m
produce logs --size 1K -n 1000 --compression zstd
consume orders -n 10
consume orders -s billing -t Key_Shared --json
consume orders-eu.+ --regex -s audit
completion bash";
const SHOWN_MAX: usize = 4;

pub fn with_examples(mut program: Command) -> Command {
    add(&mut program, "");
    program
}

fn add(parent: &mut Command, path: &str) {
    for command in parent.get_subcommands_mut() {
        let path = format!("{path}{} ", command.get_name());
        let own = EXAMPLES.lines().filter(|line| format!("{line} ").starts_with(&path));
        let lines: String = own.take(SHOWN_MAX).map(|line| format!("\n  geminga {line}")).collect();
        if !lines.is_empty() && command.get_after_help().is_none() {
            *command = std::mem::take(command).after_help(format!("Examples:{lines}"));
        }
        add(command, &path);
    }
}
