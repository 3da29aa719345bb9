-- A ledger as format 1 stored it. Never edit this file.
BEGIN TRANSACTION;
CREATE TABLE warmlane_forgotten ( tenant TEXT NOT NULL, time DOUBLE NOT NULL, PRIMARY KEY (tenant) );
CREATE TABLE warmlane_format ( name TEXT NOT NULL, version INTEGER NOT NULL, PRIMARY KEY (name) );
INSERT INTO "warmlane_format" VALUES('ledger',1);
CREATE TABLE warmlane_key_uses ( tenant TEXT NOT NULL, "key" TEXT NOT NULL, time DOUBLE NOT NULL, PRIMARY KEY (tenant, "key") );
INSERT INTO "warmlane_key_uses" VALUES('web','k',1796212800.0);
CREATE TABLE warmlane_requests ( request_id TEXT NOT NULL, time DOUBLE NOT NULL, day TEXT NOT NULL, tenant TEXT NOT NULL, "key" TEXT NOT NULL, alias TEXT NOT NULL, model TEXT NOT NULL, adapter TEXT NOT NULL, user TEXT NOT NULL, rpc TEXT NOT NULL, outcome TEXT NOT NULL, prompt_tokens INTEGER NOT NULL, cached_prompt_tokens INTEGER NOT NULL, reasoning_tokens INTEGER NOT NULL, generated_tokens INTEGER NOT NULL, thread_seconds DOUBLE NOT NULL, total_seconds DOUBLE NOT NULL, prompt_thread_seconds DOUBLE, queued_seconds DOUBLE, first_token_seconds DOUBLE, score DOUBLE, PRIMARY KEY (request_id) );
INSERT INTO "warmlane_requests" VALUES('00000000000000000000000000000001',1796212800.0,'2026-12-02','web','k','ab','chat','','ann','Generate','OK',40,0,0,7,1.5,0.0,NULL,NULL,NULL,1.0);
CREATE TABLE warmlane_totals ( day TEXT NOT NULL, tenant TEXT NOT NULL, "key" TEXT NOT NULL, alias TEXT NOT NULL, model TEXT NOT NULL, requests BIGINT NOT NULL, errors BIGINT NOT NULL, prompt_tokens BIGINT NOT NULL, cached_prompt_tokens BIGINT NOT NULL, reasoning_tokens BIGINT NOT NULL, generated_tokens BIGINT NOT NULL, timed_prompt_tokens BIGINT NOT NULL, thread_seconds DOUBLE NOT NULL, timed_prompt_seconds DOUBLE NOT NULL, PRIMARY KEY (day, tenant, "key", alias, model) ) WITHOUT ROWID ;
INSERT INTO "warmlane_totals" VALUES('2026-12-02','web','k','ab','chat',1,0,40,0,0,7,0,1.5,0.0);
CREATE TABLE warmlane_user_totals ( day TEXT NOT NULL, tenant TEXT NOT NULL, "key" TEXT NOT NULL, alias TEXT NOT NULL, model TEXT NOT NULL, user TEXT NOT NULL, requests BIGINT NOT NULL, errors BIGINT NOT NULL, prompt_tokens BIGINT NOT NULL, cached_prompt_tokens BIGINT NOT NULL, reasoning_tokens BIGINT NOT NULL, generated_tokens BIGINT NOT NULL, timed_prompt_tokens BIGINT NOT NULL, thread_seconds DOUBLE NOT NULL, timed_prompt_seconds DOUBLE NOT NULL, PRIMARY KEY (day, tenant, "key", alias, model, user) ) WITHOUT ROWID ;
INSERT INTO "warmlane_user_totals" VALUES('2026-12-02','web','k','ab','chat','ann',1,0,40,0,0,7,0,1.5,0.0);
CREATE INDEX ix_warmlane_requests_time ON warmlane_requests (time);
COMMIT;
