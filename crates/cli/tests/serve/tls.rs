//! NBD over TLS, with real clients.

use rmi_testkit::nbd::*;

use crate::served::*;

/// Makes folders for the server, a client, a revoked client and a stranger. The server's key is of `kind`.
fn with_certificates(kind: &str) -> ServeSandbox {
    let place = ServeSandbox::new();
    place.run(&format!(
        r#"curve='ec -pkeyopt ec_paramgen_curve:P-256'
        for ca in ca other; do
          openssl req -x509 -newkey $curve -nodes -subj /CN=$ca -keyout $ca.key -out $ca.pem \
            -addext keyUsage=keyCertSign,cRLSign
        done
        issue() {{
          mkdir $1; cp ca.pem $1/ca-cert.pem
          openssl req -x509 -newkey $4 -nodes -subj /CN=$1 -CA $3.pem -CAkey $3.key -keyout $1/$2-key.pem \
            -out $1/$2-cert.pem -addext basicConstraints=CA:FALSE -addext subjectAltName=IP:127.0.0.1,DNS:localhost
        }}
        issue server server ca "{kind}"; issue client client ca "$curve"
        issue revoked client ca "$curve"; issue stranger client other "$curve"
        mkdir nobody; cp ca.pem nobody/ca-cert.pem
        printf '[ca]\ndefault_ca=d\n[d]\ndatabase=index\ncrlnumber=number\ndefault_md=sha256\n' >ca.conf
        touch index; echo 01 >number
        sign='openssl ca -config ca.conf -cert ca.pem -keyfile ca.key'
        $sign -revoke revoked/client-cert.pem; $sign -gencrl -crldays 9 -out server/ca-crl.pem"#
    ));
    place
}

const SERVE: &str = "$SERVE --memory 16M --nbd 127.0.0.1:0 --tls-certificates server";

/// The arguments with which QEMU's tools reach `uri`, with the certificates in `folder`.
fn for_qemu(uri: &str, folder: &str) -> String {
    let port = uri.rsplit(':').next().unwrap();
    format!(
        "--object tls-creds-x509,id=tls,endpoint=client,dir={folder} \
         --image-opts driver=nbd,host=127.0.0.1,port={port},tls-creds=tls"
    )
}

fn can_read(place: &ServeSandbox, uri: &str, folder: &str) -> bool {
    place
        .try_run(&format!(
            "qemu-io {} -c 'read 0 512'",
            for_qemu(uri, folder)
        ))
        .status
        .success()
}

#[test]
#[ignore = "needs OpenSSL's, QEMU's and libnbd's tools; scripts/test runs it"]
fn needs_qemu_and_nbdcopy_which_move_data_over_tls() {
    for kind in ["rsa:2048", "$curve"] {
        let place = with_certificates(kind);
        let mut server = place.serve(SERVE);
        assert!(server.uri.starts_with("nbds://"));
        let output = place.run(&format!(
            "head -c 16M /dev/urandom >data; uri='{}?tls-certificates=client'
             nbdcopy --flush data $uri; nbdcopy $uri - | cmp - data
             qemu-io {} -c 'write -P 7 1 3M' -c 'read -P 7 1 3M'",
            server.uri,
            for_qemu(&server.uri, "client")
        ));
        assert!(!output.contains("fail"), "{output}");
        server.stop();
        assert_eq!(server.log(), "");
    }
}

#[test]
#[ignore = "needs OpenSSL and network namespaces; scripts/test runs it"]
fn needs_network_where_tls_listens_beyond_loopback_beside_a_vms_user() {
    let place = with_certificates("$curve");
    let mut server = place.serve(
        "exec unshare -Urn sh -c 'ip link set lo up; exec \"$RMI\" serve --memory 1M --nbd 0.0.0.0:0 \
         --tls-certificates server --vhost-user vm --allow-user 12345'"
    );
    assert!(server.uri.starts_with("nbds://"), "{}", server.uri);
    server.stop();
}

#[test]
#[ignore = "needs OpenSSL's and QEMU's tools; scripts/test runs it"]
fn needs_qemu_which_is_refused_without_a_good_certificate() {
    let place = with_certificates("$curve");
    let mut server = place.serve(SERVE);
    for folder in ["nobody", "stranger", "revoked"] {
        assert!(!can_read(&place, &server.uri, folder), "{folder}");
    }
    let plain = server.uri.replace("nbds", "nbd");
    let mut client = Client::greet(&plain);
    for code in [
        OPT_LIST,
        OPT_GO,
        OPT_INFO,
        OPT_STRUCTURED_REPLY,
        OPT_LIST_META_CONTEXT,
    ] {
        assert_eq!(client.ask(code, &query("", &[]))[0].0, REP_ERR_TLS_REQD);
    }
    client.send(&option(OPT_EXPORT_NAME, 0, &[]));
    assert_eq!(client.bytes_until_hang_up(), 0);

    // What comes in the clear behind STARTTLS is not taken for an option.
    let mut client = Client::greet(&plain);
    client.send(
        &[
            option(OPT_STARTTLS, 0, &[]),
            option(OPT_EXPORT_NAME, 0, &[]),
        ]
        .concat(),
    );
    assert_eq!(client.answers(OPT_STARTTLS), [(REP_ACK, vec![])]);
    assert!(client.bytes_until_hang_up() < 10);

    assert!(can_read(&place, &server.uri, "client"));
    server.stop();
    assert_mentions(&server.log(), &["Revoked", "needs TLS"]);

    let server = place.serve(&format!("{SERVE} --allow-unauthenticated"));
    assert!(can_read(&place, &server.uri, "nobody"));
}

#[test]
#[ignore = "needs OpenSSL's and QEMU's tools; scripts/test runs it"]
fn needs_qemu_whose_idle_connection_does_not_hold_up_a_stop() {
    let place = with_certificates("$curve");
    let mut server = place.serve(SERVE);
    let client = format!(
        "exec stdbuf -oL qemu-io {} -c 'write 0 1M' -c 'sleep 50000'",
        for_qemu(&server.uri, "client")
    );
    let _client = place.serve_as("client.log", &client);
    server.stop();
}

#[test]
#[ignore = "needs OpenSSL's and QEMU's tools; scripts/test runs it"]
fn needs_qemu_and_certificates_as_users_save_them_work_or_are_explained() {
    const REQUEST: &str = "openssl req -new -key server/server-key.pem -subj /CN=server";
    const CERTIFICATE: &str = "server/server-cert.pem";
    let place = with_certificates("$curve");
    place.run(r"cp -r server good; sed -i '1s/^/\xef\xbb\xbf/; s/$/\r/' server/*.pem");
    assert!(can_read(&place, &place.serve(SERVE).uri, "client"));
    for (damage, texts) in [
        (
            "rm server/server-key.pem",
            ["server-key.pem", "No such file"],
        ),
        (
            "rm server/ca-cert.pem",
            ["ca-cert.pem", "allow unauthenticated"],
        ),
        (
            "cp client/client-key.pem server/server-key.pem",
            ["server-key.pem", "not the key of"],
        ),
        (
            "openssl x509 -in ca.pem -outform der -out server/ca-cert.pem",
            ["ca-cert.pem", "PEM"],
        ),
        (
            &format!(
                "echo subjectAltName=DNS:x >extra; {REQUEST} | openssl x509 -req -CA ca.pem -CAkey ca.key -days -1 -extfile extra >{CERTIFICATE}"
            ),
            ["server-cert.pem", "expired"],
        ),
        (
            &format!(
                "echo extendedKeyUsage=clientAuth >extra; {REQUEST} | openssl x509 -req -CA ca.pem -CAkey ca.key -extfile extra >{CERTIFICATE}"
            ),
            ["server-cert.pem", "not for use by a server"],
        ),
        (
            "openssl ecparam -genkey -name secp521r1 >server/server-key.pem",
            ["server-key.pem", "P-384"],
        ),
        (
            "openssl ec -aes128 -passout pass:secret -in good/server-key.pem -out server/server-key.pem",
            ["server-key.pem", "password"],
        ),
        (": >server/ca-crl.pem", ["ca-crl.pem", "no revocation list"]),
        (
            "ln -sf /dev/zero server/server-cert.pem",
            ["server-cert.pem", "4 MiB"],
        ),
    ] {
        let output = place.try_run(&format!(
            "rm -r server; cp -r good server; {damage}; {SERVE}"
        ));
        assert_eq!(output.status.code(), Some(1));
        assert_mentions(&String::from_utf8_lossy(&output.stderr), &texts);
    }
}
