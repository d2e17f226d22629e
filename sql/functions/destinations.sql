-- The kinds of destination, and the rules of each. They are here, and not in Python, because plain
-- SQL can add a subscription.

-- Its key in the registry in outbox_relay/destinations/.
create function outbox.kind(url text) returns text language sql immutable
return case split_part(url, ':', 1)
    when 'http' then 'webhook' when 'https' then 'webhook' when 'amqp' then 'rabbitmq' when 'amqps' then 'rabbitmq'
    when 'rediss' then 'redis' else split_part(url, ':', 1)
end;

-- These kinds are named like the extras that bring their clients.
create function outbox.is_broker(kind text) returns boolean language sql immutable
return kind in ('kafka', 'rabbitmq', 'nats', 'redis', 'sqs');

-- How many messages a relay hands to a broker's client at a time, where `batch_size` does not say.
-- The limits count what is handed over, so under them it is one.
create function outbox.publish_size(s outbox.subscriptions) returns integer language sql immutable
return case when outbox.is_broker(outbox.kind(s.url)) and s.batch_size = 1 and s.rate_limit is null and s.max_in_flight is null
            then 500 end;

-- What a relay must be able to do to serve a subscription. Relays claim only what they can serve,
-- so an older one leaves alone a subscription that uses a newer feature.
create function outbox.needs(s outbox.subscriptions) returns text[] language sql immutable
return array[case when outbox.kind(s.url) = 'handler' then s.url else outbox.kind(s.url) end];

-- What a subscription needs, for a sentence such as "no running relay has …".
create function outbox.in_words(needs text[]) returns text language sql immutable
return (
    select string_agg(case when outbox.is_broker(need) then 'the extra outbox-relay[' || need || ']'
                           else replace(need, 'handler:', 'the handler ') end, ' and ')
    from unnest(needs) need
);

-- Why nothing can be sent to a subscription, given how many relays run and whether one can serve it.
create function outbox.why_stopped(fault text, needs text[], relays bigint, is_served boolean) returns text language sql immutable
return coalesce(fault, case when relays = 0 then 'no relay is running'
                            when not is_served then 'no running relay has ' || outbox.in_words(needs) end);

create function outbox.broker_problem(s outbox.subscriptions) returns text language plpgsql as $$
declare
    kind constant text := outbox.kind(s.url);
    host constant text := E'([^][/?#@:,\\s]+|\\[[0-9A-Fa-f:.]+\\])([:]\\d{1,5})?';
    login constant text := E'([^/?#@\\s]*@)?';
    form record;
begin
    select * into form from (values
        ('kafka', 'kafka://HOST:9092[,HOST:9092…]', login || host || '(,' || host || ')*/?', '[A-Za-z0-9._-]{1,249}'),
        ('rabbitmq', 'amqp://HOST/VHOST', login || host || E'(/[^/?#\\s]*)?', E'[^*#\\s]{1,255}'),
        ('nats', 'nats://HOST:4222[,HOST:4222…]', login || host || '(,' || host || ')*/?', E'[^*>.\\s]+([.][^*>.\\s]+)*'),
        ('redis', 'redis://HOST:6379/DATABASE', login || host || E'(/\\d*)?', E'\\S+'),
        ('sqs', 'sqs://REGION', '[a-z0-9-]+/?', '[A-Za-z0-9_-]{1,80}([.]fifo)?')
    ) forms (name, example, address, topic) where name = kind;
    return case
    when s.url !~ ('^[a-z]+://' || form.address || '$') or length(outbox.without_credentials(s.url)) > 4096
        then 'url must be like ' || form.example || '; other settings go in options'
    when exists (select from regexp_matches(outbox.without_credentials(s.url), '[:]([0-9]+)(,|/|$)', 'g') port
                 where port[1]::integer not between 1 and 65535)
        then 'the port of url must be 1 to 65535'
    when s.topic is null and kind = 'sqs' then 'SQS needs a topic, which is the name of the queue'
    when regexp_replace(s.topic, '[{](type|tenant)[}]', 'x', 'g') !~ ('^' || form.topic || '$') or length(s.topic) > 255
        or regexp_replace(s.topic, '[{](type|tenant)[}]', '', 'g') ~ '[{}]'
        then 'topic is not a name that ' || kind || ' can publish to; it may hold {type} and {tenant}'
    when jsonb_typeof(s.options) <> 'object' then 'options must be a JSON object'
    when num_nonnulls(s.headers, s.body_signature, s.header_prefix) > 0
        then 'headers, body_signature and header_prefix need an HTTP url'
    end;
end $$;

create function outbox.is_http_url(url text) returns boolean language sql immutable
return url ~ E'^https?://([^/?#@\\s]*@)?([^][/?#@:\\s]+|\\[[0-9A-Fa-f:.]+\\])([:]\\d{1,5})?([/?#]\\S*)?$';

create function outbox.has_bad_port(http_url text) returns boolean language sql immutable
return substring(http_url from '^https?://[^/?#]*[:]([0-9]{1,5})($|[/?#])')::integer not between 1 and 65535;

create function outbox.oauth2_problem(s outbox.subscriptions) returns text language plpgsql as $$
declare
    token_url constant text := lower(s.oauth2 ->> 'token_url');
begin
    return case
    when jsonb_typeof(s.oauth2) <> 'object' then 'oauth2 must be a JSON object'
    when not s.oauth2 ?& '{token_url, client_id, client_secret}' then 'oauth2 needs token_url, client_id and client_secret'
    when s.oauth2 - '{token_url, client_id, client_secret, scope, audience}'::text[] <> '{}'
        then 'oauth2 takes only token_url, client_id, client_secret, scope and audience'
    when exists (select from jsonb_each(s.oauth2) where jsonb_typeof(value) <> 'string' or length(value #>> '{}') not between 1 and 8192)
        then 'the values of oauth2 must be text of 1 to 8192 characters'
    when not outbox.is_http_url(token_url) or outbox.has_bad_port(token_url) or token_url <> outbox.without_credentials(token_url)
        then 'oauth2: token_url must be https://HOST/… or http://HOST/…, with a valid port, and no credentials or spaces'
    when s.url <> outbox.without_credentials(s.url) or exists (select from jsonb_object_keys(s.headers) h where lower(h) = 'authorization')
        then 'oauth2 sets the Authorization header, so url and headers cannot also give credentials'
    end;
end $$;

create function outbox.destination_problem(s outbox.subscriptions) returns text language plpgsql as $$
declare
    header_name constant text := '^[A-Za-z0-9!#$&''*+.^_`|~-]+$';
    prefix constant text := lower(coalesce(s.header_prefix, case when s.body_signature is not null then 'X-Webhook' end));
    is_webhook constant boolean := outbox.kind(s.url) = 'webhook';
    is_broker constant boolean := outbox.is_broker(outbox.kind(s.url));
begin
    return case
    when s.self_service and not is_webhook then 'url must be HTTP for self_service: a tenant cannot have a handler or a broker'
    when is_broker and outbox.broker_problem(s) is not null then outbox.broker_problem(s)
    when not (is_broker or outbox.is_http_url(s.url) or s.url ~ '^handler[:][A-Za-z0-9_.-]+$')
        or s.url ~ E'[\\x01-\\x1f\\x7f]' or length(outbox.without_credentials(s.url)) > 4096
        then 'url must be https://HOST/…, http://HOST/…, handler:NAME, or begin with kafka://, amqp://, nats://, '
             || 'redis:// or sqs://, with no spaces'
    when outbox.has_bad_port(s.url) then 'the port of url must be 1 to 65535'
    when not is_broker and num_nonnulls(s.topic, s.options) > 0 then 'topic and options need a broker''s url'
    when s.batch_size > 1 and is_webhook and s.envelope in ('event', 'raw')
        then 'batch_size over 1 needs the standard or the cloudevents envelope'
    when not is_webhook and (s.oauth2 is not null or s.signing <> 'hmac') then 'oauth2 and signing need an HTTP url'
    when not (is_webhook or is_broker) and s.transform is not null then 'transform does not apply to a handler'
    when s.header_prefix !~ header_name or prefix = 'webhook'
        then 'header_prefix must be a header name such as X-Webhook, other than webhook'
    when jsonb_typeof(s.headers) <> 'object' then 'headers must be a JSON object'
    when exists (select from jsonb_each(s.headers) h where h.key !~ header_name)
        then 'headers has a name that HTTP does not allow'
    when exists (select from jsonb_each(s.headers) h
                 where jsonb_typeof(h.value) <> 'string' or h.value #>> '{}' ~ E'[\\x01-\\x08\\x0a-\\x1f\\x7f]')
        then 'the values of headers must be strings with no line breaks or control characters'
    when exists (select from jsonb_object_keys(s.headers) h where lower(h) in (
            'webhook-id', 'webhook-timestamp', 'webhook-signature', 'webhook-attempt',
            prefix || '-signature', prefix || '-delivery-id', prefix || '-timestamp',
            prefix || '-attempt', prefix || '-event', 'traceparent', 'tracestate',
            'content-type', 'content-length', 'content-encoding', 'transfer-encoding', 'connection', 'host'))
        then 'headers must not replace a signature or another header that the relay sets, except User-Agent'
    when num_nonnulls(s.client_cert_pem, s.ca_pem, s.pinned_cert_sha256) > 0 and not starts_with(s.url, 'https')
        then 'client_cert_pem, ca_pem and pinned_cert_sha256 need an https:// url; a broker''s TLS goes in options'
    when concat(s.client_cert_pem, s.ca_pem, s.client_key_ref, s.client_key_ciphertext) ~ 'PRIVATE KEY'
        then 'a private key is never stored; point client_key_ref at it'
    when s.client_cert_pem !~ '-----BEGIN CERTIFICATE-----' then 'client_cert_pem must be a PEM certificate'
    when s.ca_pem !~ '-----BEGIN CERTIFICATE-----' then 'ca_pem must be a PEM certificate'
    when (s.client_cert_pem is null) <> (s.client_key_ref is null) then 'client_cert_pem and client_key_ref go together'
    when s.client_key_ref !~ '^(file:///|kms://).' then 'client_key_ref must be file:///PATH or kms://ARN'
    when coalesce(starts_with(s.client_key_ref, 'kms'), false) <> (s.client_key_ciphertext is not null)
        then 'client_key_ciphertext goes with a kms:// client_key_ref'
    when exists (select from unnest(s.pinned_cert_sha256) pin where pin is null or pin !~ '^[0-9a-f]{64}$')
        then 'pinned_cert_sha256 must hold SHA-256 digests of 64 hex digits'
    when s.oauth2 is not null then outbox.oauth2_problem(s)
    end;
end $$;
