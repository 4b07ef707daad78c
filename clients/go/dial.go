package moorage

import (
	"cmp"
	"context"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"math"
	"net"
	"os"
	"regexp"
	"strconv"
	"strings"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/backoff"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/credentials/insecure"
	_ "google.golang.org/grpc/health" // Without it, healthCheckConfig is ignored.
	"google.golang.org/grpc/keepalive"
	"google.golang.org/grpc/resolver"
	"google.golang.org/grpc/resolver/manual"

	mooragev1 "moorage/v1"
)

const serviceConfig = `{"loadBalancingConfig": [{"round_robin": {}}], "healthCheckConfig": {"serviceName": ""}}`

var hostPattern = regexp.MustCompile(`^[\w.:%-]+$`)

// Options are the settings of [Dial]. The zero value is a plain connection to the default cluster.
type Options struct {
	// Cluster is the cluster of every request that names none. Empty means "default".
	Cluster string
	// Token is a bearer token. Without TLS it travels in the clear.
	Token string
	// TLS turns TLS on. An empty config trusts the system's authorities. See [LoadTLS].
	TLS *tls.Config
	// Timeout limits a call, retries included, whose context has no deadline. Zero means one minute. The stubs' streams
	// have no limit.
	Timeout time.Duration
	// Attempts is how often a call is tried at most. Zero means 8, which takes up to five seconds of pauses.
	Attempts int
	// DialOptions come after the client's own, and so override them. Chained interceptors see each attempt.
	DialOptions []grpc.DialOption
}

// Dial makes a client, which connects on its first call.
//
// The address is "host:port" or "unix:/path", or several with commas. Calls take turns among the healthy workers. A
// single name stands for every worker that it resolves to; in a list, each entry stands for one.
func Dial(address string, options Options) (*Client, error) {
	if err := options.check(); err != nil {
		return nil, err
	}
	target, resolving, err := resolve(address, options.TLS)
	if err != nil {
		return nil, err
	}
	calls := &caller{
		cluster:  options.Cluster,
		timeout:  cmp.Or(options.Timeout, time.Minute),
		attempts: cmp.Or(options.Attempts, 8),
	}
	calls.open, calls.close = context.WithCancel(context.Background())
	conn, err := grpc.NewClient(target, append(resolving, options.forGRPC(calls)...)...)
	if err != nil {
		return nil, fmt.Errorf("moorage: %w", err)
	}
	return &Client{
		Placement: mooragev1.NewPlacementServiceClient(conn),
		Cluster:   mooragev1.NewClusterServiceClient(conn),
		Planning:  mooragev1.NewPlanningServiceClient(conn),
		Queues:    mooragev1.NewQueueServiceClient(conn),
		conn:      conn,
		caller:    calls,
	}, nil
}

func (o Options) check() error {
	switch {
	case strings.ContainsFunc(o.Token, func(r rune) bool { return r < ' ' || r > '~' }):
		return errors.New("moorage: Token holds a line break, or another character that is not printable ASCII; remove it")
	case o.Timeout < 0:
		return fmt.Errorf("moorage: Timeout is %v; give a time above zero, or leave it out", o.Timeout)
	case o.Attempts < 0:
		return fmt.Errorf("moorage: Attempts is %d; give 1 or more, or leave it out", o.Attempts)
	}
	return nil
}

func (o Options) forGRPC(calls *caller) []grpc.DialOption {
	transport := insecure.NewCredentials()
	if o.TLS != nil {
		transport = credentials.NewTLS(o.TLS)
	}
	options := []grpc.DialOption{
		grpc.WithTransportCredentials(transport),
		grpc.WithDefaultServiceConfig(serviceConfig),
		grpc.WithDisableServiceConfig(),
		grpc.WithDefaultCallOptions(grpc.MaxCallRecvMsgSize(math.MaxInt32)),
		// A worker answers pings however busy it is. gRPC for Go sends at most one every ten seconds.
		grpc.WithKeepaliveParams(keepalive.ClientParameters{
			Time: 10 * time.Second, Timeout: 4 * time.Second, PermitWithoutStream: true,
		}),
		grpc.WithConnectParams(grpc.ConnectParams{
			Backoff:           backoff.Config{BaseDelay: firstPause, Multiplier: 1.6, Jitter: 0.2, MaxDelay: longestPause},
			MinConnectTimeout: 5 * time.Second,
		}),
		grpc.WithChainUnaryInterceptor(calls.unary),
		grpc.WithChainStreamInterceptor(calls.stream),
	}
	if o.Token != "" {
		options = append(options, grpc.WithPerRPCCredentials(bearer(o.Token)))
	}
	return append(options, o.DialOptions...)
}

// resolve gives gRPC's target for an address, and the resolver that a list needs.
func resolve(address string, config *tls.Config) (string, []grpc.DialOption, error) {
	var workers []resolver.Address
	for entry := range strings.SplitSeq(address, ",") {
		worker, err := parseAddress(strings.TrimSpace(entry))
		if err != nil {
			return "", nil, err
		}
		if config != nil && config.ServerName != "" {
			worker.ServerName = config.ServerName
		}
		workers = append(workers, worker)
	}
	if len(workers) > 1 {
		list := manual.NewBuilderWithScheme("moorage")
		list.InitialState(resolver.State{Addresses: workers})
		return "moorage:///workers", []grpc.DialOption{grpc.WithResolvers(list)}, nil
	}
	if isSocket(workers[0].Addr) {
		return workers[0].Addr, nil, nil
	}
	// The target is a URL, in which an IPv6 zone's percent sign needs escaping.
	return "dns:///" + strings.ReplaceAll(workers[0].Addr, "%", "%25"), nil, nil
}

func isSocket(address string) bool {
	return strings.HasPrefix(address, "unix:/")
}

func parseAddress(address string) (resolver.Address, error) {
	if isSocket(address) {
		return resolver.Address{Addr: address, ServerName: "localhost"}, nil
	}
	hostPort := strings.TrimPrefix(address, "dns:///")
	if host, port, err := net.SplitHostPort(hostPort); err == nil && hostPattern.MatchString(host) {
		if number, err := strconv.ParseUint(port, 10, 16); err == nil && number > 0 {
			return resolver.Address{Addr: hostPort, ServerName: hostPort}, nil
		}
	}
	// What comes before an @ may be a password.
	if at := strings.LastIndex(address, "@"); at >= 0 {
		address = "..." + address[at:]
	}
	return resolver.Address{}, fmt.Errorf("moorage: %q is not an address; write HOST:PORT or unix:/path", address)
}

type bearer string

func (b bearer) GetRequestMetadata(context.Context, ...string) (map[string]string, error) {
	return map[string]string{"authorization": "Bearer " + string(b)}, nil
}

func (bearer) RequireTransportSecurity() bool { return false }

// LoadTLS makes a config from PEM files. Without caFile it trusts the system's authorities. certFile and keyFile are for
// mutual TLS, and are read again for each connection, so renewing them needs no restart.
func LoadTLS(caFile, certFile, keyFile string) (*tls.Config, error) {
	config := &tls.Config{}
	if caFile != "" {
		pem, err := os.ReadFile(caFile)
		if err != nil {
			return nil, fmt.Errorf("moorage: reading the authorities: %w", err)
		}
		config.RootCAs = x509.NewCertPool()
		if !config.RootCAs.AppendCertsFromPEM(pem) {
			return nil, fmt.Errorf("moorage: %q holds no certificate; give a PEM file", caFile)
		}
	}
	if (certFile == "") != (keyFile == "") {
		return nil, errors.New("moorage: a client certificate and its key go together; give both")
	}
	if certFile == "" {
		return config, nil
	}
	config.GetClientCertificate = func(*tls.CertificateRequestInfo) (*tls.Certificate, error) {
		pair, err := tls.LoadX509KeyPair(certFile, keyFile)
		if err != nil {
			return nil, fmt.Errorf("moorage: reading the client certificate %q and its key: %w", certFile, err)
		}
		return &pair, nil
	}
	if _, err := config.GetClientCertificate(nil); err != nil {
		return nil, err
	}
	return config, nil
}
